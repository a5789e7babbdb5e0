# The committed results: hours on two cores. quick.yml explains each parameter.
profile: laptop
jobs: -1
side_by_side: 1
scheduler: null
committed: []
use_authors_files: true

pool: bsds500
size: 96
labels: 1000
large_pool: bsds500
large_size: 256
large_labels: 1000
smallest_scale: 0.3
extra_labels: 2400
validation: 0.05

backbone: convnext_atto.d2_in1k
pretrained: true
seeds: 3
epochs: 24
batch: 16
rate: 1.2e-3
checks: 24
large_crops: 400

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
timing_images: 3
blind_images: 12
camera_pairs: polyu

mixed_denoisers: [huber-tv-admm, huber-tgv-120]
variants: [plain-mlp, slot-affine, stage-0, all-stages, fewer-labels, equal-steps, wide-range, composed]
mixed_seeds: 4
tgv_seeds: 6
tgv_epochs: 20
mixed_labels: 5000
variant_labels: 1000
ablation_labels: 5000
ablation_seeds: 4
mixed_backbone: convnext_atto.d2_in1k
mixed_epochs: 10
mixed_batch: 16
mixed_test_set: bsds500-val
mixed_tests: 300
cnn_crops: 50000

prior: shipped
shots: [1, 2, 4, 16, 32, 64, 128]
shot_denoisers: [diffpir, nlm]
shot_methods: [cnn, hyperdn-imagenet, hyperdn, hyperdn-authors]
extra_shots: 3
shot_seeds: 10
shot_labels: 160
shot_size: 128
shot_epochs: 150
frozen_encoder: true
shot_test_set: bsds500-val
shot_tests: 50
made_up: 60
adapted_denoisers: [non_local_means, wavelet, inverse_tv, blend, blur, wiener, low_pass, perona_malik]
adapted_tests: 50
curve_points: 13

tuning_test_set: cbsd68
tuning_images: 12
tuning_denoisers: [gaussian-blur, l2-tv, l2-tgv, dequip]
dequip_size: 80

timing_seconds: 0.4

transfer_size: 48
transfer_shots: [1, 4, 16]
transfer_seeds: 3
transfer_steps: 50
transfer_tests: 40
inverse_tests: 8

speed_shapes: [[96, 96], [512, 768], [3000, 4000], [24, 6000], [333, 517]]
