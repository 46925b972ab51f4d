"""StackGAN, AttnGAN and DM-GAN, and the DAMSM encoders that condition them on text."""
