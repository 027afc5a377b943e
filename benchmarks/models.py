"""Real architectures for benchmarks and acceptance runs.

FORCED:  name -> (builder, ops kept in PyTorch). TensorRT takes all of these whole, so one op is
         forced out, as a custom kernel or an accuracy workaround would.
NATURAL: name -> builder. These break, or fail to compile, with no help.

A builder returns (module in eval mode, example args). Language models are narrow but full depth:
the graph is the real one and the weights stay small. Needs torchvision, timm and transformers.
"""

import torch

ATEN = "torch.ops.aten."
ATTENTION = {ATEN + "scaled_dot_product_attention.default"}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, **kwargs):
        super().__init__()
        self.model, self.kwargs = model, kwargs

    def forward(self, x):
        return self.model(x, **self.kwargs)[0]


class Speech(torch.nn.Module):
    """Spectrogram, convolution, GRU."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(1025, 64, 3)
        self.gru = torch.nn.GRU(64, 64, batch_first=True)
        self.head = torch.nn.Linear(64, 30)
        self.register_buffer("window", torch.hann_window(2048))

    def forward(self, audio):
        spectrum = torch.stft(audio, 2048, window=self.window, return_complex=True).abs().log1p()
        return self.head(self.gru(self.conv(spectrum).relu().transpose(1, 2))[0]).log_softmax(-1)


def image(size=224):
    return (torch.randn(1, 3, size, size),)


def tokens(length=64):
    return (torch.randint(3, 500, (2, length)),)


def from_torchvision(name):
    import torchvision

    return torchvision.models.get_model(name).eval(), image()


def from_timm(name, size=224):
    import timm

    return timm.create_model(name).eval(), image(size)


def from_config(kind, args, call=None, **config):
    from transformers import AutoConfig, AutoModel

    model = AutoModel.from_config(AutoConfig.for_model(kind, **config))
    return FirstOutput(model, **(call or {})).eval(), args


def pretrained(name, args):
    from transformers import AutoModel

    return FirstOutput(AutoModel.from_pretrained(name)).eval(), args


def decoder(kind, layers, **config):
    return from_config(
        kind,
        tokens(),
        {"use_cache": False},
        num_hidden_layers=layers,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
        pad_token_id=0,
        **config,
    )


FORCED = {
    "resnet50": (lambda: from_torchvision("resnet50"), {ATEN + "add.Tensor"}),
    "densenet201": (lambda: from_torchvision("densenet201"), {ATEN + "cat.default"}),
    "swin_t": (lambda: from_torchvision("swin_t"), {ATEN + "_softmax.default"}),
    "nasnet": (lambda: from_timm("nasnetalarge", 331), {ATEN + "avg_pool2d.default"}),
    "bert": (lambda: from_config("bert", tokens(128)), {ATEN + "gelu.default"}),
    "llama32": (lambda: decoder("llama", 32), ATTENTION),
    "llama80": (lambda: decoder("llama", 80), ATTENTION),
    "mamba": (
        lambda: from_config(
            "mamba", tokens(32), {"use_cache": False}, hidden_size=64, num_hidden_layers=8, vocab_size=512
        ),
        {ATEN + "exp.default"},
    ),
}

NATURAL = {
    "speech": lambda: (Speech().eval(), (torch.randn(1, 16000),)),
    "mixtral": lambda: decoder("mixtral", 2),
    "nfnet": lambda: from_timm("eca_nfnet_l0"),
    "volo": lambda: from_timm("volo_d1_224"),
    "rt_detr": lambda: from_config("rt_detr", image(256)),
    "detr": lambda: pretrained("facebook/detr-resnet-50", image()),
    "fnet": lambda: from_config("fnet", tokens(), hidden_size=128, intermediate_size=256, vocab_size=512),
}
