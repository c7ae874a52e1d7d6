# accelerate launch --config_file recipes/accelerate/zero3.yaml --num_processes 4 recipes/lora.py ...
# Partitions parameters, gradients and optimizer states across devices. Requires the deepspeed extra.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  zero3_init_flag: false
  gradient_accumulation_steps: auto
  gradient_clipping: auto
mixed_precision: "no"
num_machines: 1
num_processes: 2
