# Minutes on two cores, on photographs that come with scikit-image. It loads the models that `laptop` trained.
profile: quick
jobs: -1                      # worker processes; -1 is one for each core
side_by_side: 2               # notebooks that `hyperdn reproduce` runs at once; if several, each has one process
scheduler: null               # a Dask scheduler's address, such as tcp://head:8786, to make the labels there
committed: [checkpoint]       # what is loaded from the laptop run: checkpoint (its models), labels. [] trains from scratch
use_authors_files: false      # whether to download the authors' checkpoint and labels, and score them

# Labels
pool: bundled-train           # the photographs of the twelve small sources
size: 48                      # their crops' side
labels: 15                    # labels in each of them
large_pool: bundled-train     # the same three for the one large source
large_size: 64
large_labels: 15
smallest_scale: 0.3           # crops are cut from photographs shrunk by up to this factor
extra_labels: 60              # further L2-TV labels for hyperdn+; its other extra sets are shares of this
validation: 0.2               # share of the photographs that training holds out

# hyperdn, the paper's method
backbone: convnext_atto.d2_in1k  # any timm name; stages 0-1 of this one need no download
pretrained: true              # whether the backbones start from ImageNet weights
seeds: 1
epochs: 32
batch: 12
rate: 4e-4
checks: 32                    # validations during a training
large_crops: 15               # how many of the large source's labels it trains on

# hyperdn+, ours
plus_seeds: 1
plus_epochs: 20
plus_batch: 32
plus_rate: 2e-3
draws: 2                      # noise draws for each label

# Tests
main_test_set: bundled-test   # where the paper uses Kodak24
test_sets: [bundled-test]
unseen_set: bundled-test      # photographs that played no part in the design of hyperdn+
test_images: 2                # at most this many of each set
test_size: 128                # the side of test crops; 0 is whole photographs
transfer_test_size: 0         # the same for Tables 3 and 9; null follows test_size
test_crop_size: 48            # for the configurations that the paper does not test
timing_images: 2              # images that are timed, one at a time
blind_images: 2               # test crops for each noise, for hd.denoise
camera_pairs: bundled-pairs   # noisy and clean shots from cameras; here, synthetic

# Mixed noise and the ablations
mixed_denoisers: [huber-tv-admm]  # the rows of Table 2; the other is huber-tgv-120
variants: []                  # further trainings, which notebooks 05 and 08 describe
mixed_seeds: null             # seeds of Tables 2, 7 and 8; null follows seeds
tgv_seeds: null               # seeds and epochs of Table 2's Huber-TGV row; null follows mixed_seeds and mixed_epochs
tgv_epochs: null
mixed_labels: 15              # labels of each single noise for hyperdn and the CNNs; hyperdn+ uses `labels`
variant_labels: 15            # the same for its variants
ablation_labels: null         # the same for Tables 7 and 8; null follows variant_labels
ablation_seeds: null          # seeds of Tables 7 and 8; null follows mixed_seeds
mixed_backbone: convnext_atto.d2_in1k
mixed_epochs: 1
mixed_batch: 8
mixed_test_set: bundled-test  # photographs that no training sees
mixed_tests: 12               # crops of them
cnn_crops: 500                # a per-configuration CNN stops once it has seen about this many crops

# Few-shot transfer, to DiffPIR and to other denoisers
prior: shipped                # or a diffusers model, or the paper's checkpoint file (looked for under HYPERDN_DATA)
shots: [1, 2, 4]              # numbers of labels
shot_denoisers: [diffpir]     # the targets of Table 5; nlm is the other
shot_methods: [cnn, hyperdn-imagenet, hyperdn]  # its networks; hyperdn-authors is the other
extra_shots: null             # nlm and hyperdn-authors use only the first N entries of shots; null means all
shot_seeds: 3                 # draws of the labels; null follows seeds
shot_labels: 8                # each seed draws its labels from this many
shot_size: 48                 # the side of training and test crops
shot_epochs: 150
frozen_encoder: true          # whether hyperdn's backbone stays as it is
shot_test_set: bundled-test
shot_tests: 6
made_up: 24                   # synthetic examples that hd.adapt adds to its images; its default is 60
adapted_denoisers: [blend, blur, low_pass]  # those of study/example_denoisers.py that notebook 10 adapts to
adapted_tests: 24             # its test crops
curve_points: 9               # points on each test crop's curve of PSNR against the weight

# Tuning without ground truth
tuning_test_set: bundled-test
tuning_images: 2
tuning_denoisers: [gaussian-blur, l2-tv]  # the others are l2-tgv, nlm and dequip
dequip_size: 64               # DeQuIP is tested on grey crops of this side

# Transfer to speckle and to deblurring
transfer_size: 32             # the side of training and test crops
transfer_shots: [1, 4]        # numbers of labels; each seed draws them from a pool of twice the largest
transfer_seeds: 1
transfer_steps: 20            # steps of fine-tuning; the CNN follows cnn_crops instead
transfer_tests: 8             # test crops, from shot_test_set
inverse_tests: 2              # test crops on which hd.tune solves each inverse problem

# The benchmark: a small image, a photograph, then any others
speed_shapes: [[48, 48], [96, 128]]
timing_seconds: 0.05          # each measurement repeats its call for at least this long
