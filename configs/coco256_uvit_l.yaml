# U-ViT-L/2. The other settings are U-ViT-S/2's, and have not been tuned for this size.
extends: coco256_icfg
run_dir: runs/coco256_uvit_l
model: {width: 1024, depth: 20, heads: 16}
