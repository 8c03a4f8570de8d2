"""The backbones that the PVT paper compares with: ResNet, TNT and T2T-ViT."""
