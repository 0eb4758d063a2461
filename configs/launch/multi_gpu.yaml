# accelerate launch --config_file configs/launch/multi_gpu.yaml [--num_processes N] train.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # train.precision decides
use_cpu: false
