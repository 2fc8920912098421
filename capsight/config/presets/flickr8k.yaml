# The small model on Flickr8k, probed on CIFAR-10.
extends: small
data:
  path: data/flickr8k
  format: flickr
evaluate:
  cifar10: {kind: linear_probe, data: data/cifar10.tar.gz}
