# Table 4's CFG row: every caption is shown at full scale.
extends: coco256_icfg
run_dir: runs/coco256_cfg
policy: {name: cfg}
