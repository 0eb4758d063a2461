# On every node, with its own rank and the first node's address:
# accelerate launch --config_file configs/launch/multi_node.yaml --machine_rank R --main_process_ip HOST train.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # train.precision decides
use_cpu: false
