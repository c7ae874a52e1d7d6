# accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 4 recipes/lora.py ...
# mixed_precision is off because allm selects bfloat16 through --dtype.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
