"""Evaluation tasks, metrics and plots for word vectors and encoders."""
