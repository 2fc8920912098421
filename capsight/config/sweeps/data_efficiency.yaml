# The published ablation of the amount of data.
grid:
  train.percentage: [10, 20, 50, 100]
  train.single_caption: [true, false]
