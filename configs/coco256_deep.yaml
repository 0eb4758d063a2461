# U-ViT-S/2 (Deep): 8 + 1 + 8 blocks.
extends: coco256_icfg
run_dir: runs/coco256_deep
model: {depth: 16}
