"""The workloads of gpu.py, and their scheduling."""
