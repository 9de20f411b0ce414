# Launch on each machine with its own --machine_rank, and with --main_process_ip set to the address of machine 0.
# num_processes counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
# On GPUs without bfloat16, such as T4 and V100, use fp16.
mixed_precision: bf16
num_machines: 2
num_processes: 4
main_process_port: 29500
rdzv_backend: static
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
