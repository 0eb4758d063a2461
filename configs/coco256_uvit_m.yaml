# U-ViT-M/2. The other settings are U-ViT-S/2's, and have not been tuned for this size.
extends: coco256_icfg
run_dir: runs/coco256_uvit_m
model: {width: 768, depth: 16, heads: 12}
