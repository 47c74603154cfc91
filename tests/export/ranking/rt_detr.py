"""A small RT-DETRv2: its top-k is inside the model, and the chosen queries then attend to each other."""

import torch
import transformers


def small_rt_detr(initializer_range=0.1):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 1, 1], out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrV2Config(
        backbone_config=backbone,
        encoder_in_channels=[16, 24, 32],
        encoder_hidden_dim=32,
        encoder_ffn_dim=32,
        encoder_attention_heads=2,
        d_model=32,
        decoder_in_channels=[32, 32, 32],
        decoder_ffn_dim=32,
        decoder_layers=2,
        decoder_attention_heads=2,
        num_queries=30,
        num_labels=5,
        initializer_range=initializer_range,
    )
    torch.manual_seed(0)
    model = transformers.RTDetrV2ForObjectDetection(config)
    # With the statistics that they start with, its norms let the activations fall below the range of fp16.
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    model.eval()
    model.model.encoder.train()
    model.model.encoder_input_proj.train()
    model.model.decoder_input_proj.train()
    with torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    return model.eval()
