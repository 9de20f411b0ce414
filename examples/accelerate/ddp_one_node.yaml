# Every process holds a replica of the model. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
# On GPUs without bfloat16, such as T4 and V100, use fp16.
mixed_precision: bf16
num_machines: 1
num_processes: 2
