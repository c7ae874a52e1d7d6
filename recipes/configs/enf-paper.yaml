# Zhao et al. (2024): the frequency tracks of harmonics 1 to 3, denoised by VMD and RFA, and a single-layer CNN.
# docs/enf.md lists the deviations from the paper.
detector: enf
method: paper
harmonics: [1, 2, 3]
denoise: [vmd, rfa]
filters: 75
kernel_size: 130
optim: sgd
learning_rate: 0.05
weight_decay: 0
simulated_share: 0
augment_share: 0
# The paper trains on 2,000 clips, and reports neither the batch size nor the number of epochs.
clips: 8000
per_device_train_batch_size: 32
num_train_epochs: 12
