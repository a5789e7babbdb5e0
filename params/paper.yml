# Appendix A's data and settings: a GPU and days. quick.yml explains each parameter.
profile: paper
jobs: -1
side_by_side: 1
scheduler: null
committed: []
use_authors_files: false

pool: stl10
size: 96
labels: 5000
large_pool: wed
large_size: 256
large_labels: 4344
smallest_scale: 1.0
extra_labels: 4800
validation: 0.05

backbone: convnextv2_base.fcmae_ft_in22k_in1k  # its weights are CC BY-NC 4.0
pretrained: true
seeds: 5
epochs: 80
batch: 128
rate: 2e-4
checks: 80
large_crops: 4344

plus_seeds: 5
plus_epochs: 90
plus_batch: 128
plus_rate: 2e-3
draws: 3

main_test_set: kodak24
test_sets: [cbsd68, kodak24, urban100]
unseen_set: bsds500-rest
test_images: 100
test_size: 0
transfer_test_size: null
test_crop_size: 256
timing_images: 24
blind_images: 24
camera_pairs: polyu

mixed_denoisers: [huber-tv-admm, huber-tgv-120]
variants: [plain-mlp, slot-affine, stage-0, all-stages, fewer-labels, wide-range, composed]
mixed_seeds: null
tgv_seeds: null
tgv_epochs: null
mixed_labels: 5000
variant_labels: 5000
ablation_labels: null
ablation_seeds: null
mixed_backbone: convnextv2_base.fcmae_ft_in22k_in1k
mixed_epochs: 80
mixed_batch: 256
mixed_test_set: stl10-test
mixed_tests: 8000
cnn_crops: 500000

prior: 256x256_diffusion_uncond.pt
shots: [1, 2, 4, 16, 32, 64, 128]
shot_denoisers: [diffpir]
shot_methods: [cnn, hyperdn-imagenet, hyperdn]
extra_shots: null
shot_seeds: null
shot_labels: 4344
shot_size: 256
shot_epochs: 150
frozen_encoder: false
shot_test_set: bsds500-val
shot_tests: 50
made_up: 60
adapted_denoisers: [non_local_means, wavelet, inverse_tv, blend, blur, wiener, low_pass, perona_malik]
adapted_tests: 50
curve_points: 21

tuning_test_set: cbsd68
tuning_images: 68
tuning_denoisers: [gaussian-blur, l2-tv, l2-tgv, dequip]
dequip_size: 180

timing_seconds: 0.4

transfer_size: 128
transfer_shots: [1, 2, 4, 16, 64, 256]
transfer_seeds: 10
transfer_steps: 600
transfer_tests: 300
inverse_tests: 100

speed_shapes: [[96, 96], [512, 768], [3000, 4000], [24, 6000], [333, 517]]
