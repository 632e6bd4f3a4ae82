"""Small training jobs of many kinds. Each entry takes the data folder."""

from functools import partial

from benchmarks.training.varied import images, synthetic, text

VARIED = {
    "mlp": images.classifier,
    "mlp_normal_1": partial(images.classifier, kind="normal_1"),
    "mlp_100_steps": partial(images.classifier, steps=100),
    "mlp_batch_4": partial(images.classifier, batch=4, steps=3000),
    "continue_after_30": partial(images.continued, first_steps=30),
    "continue_after_6000": partial(images.continued, first_steps=6000),
    "linear_probe": images.linear_probe,
    "lora_normal_1": partial(images.lora, std=1.0),
    "gpt_normal_0.02": text.gpt,
    "gpt_lora": text.gpt_lora,
    "factors_uniform": lambda _: synthetic.factorisation("uniform"),
    "siren": images.siren,
    "pinn": lambda _: synthetic.pinn(),
    "vi_zeros": lambda _: synthetic.variational("zeros"),
    "mlp_orthogonal": partial(images.classifier, kind="orthogonal"),
    "mlp_normal_0.02": partial(images.classifier, kind="normal_0.02"),
    "mlp_identity": partial(images.classifier, kind="identity"),
    "mlp_15000_steps": partial(images.classifier, steps=15_000),
    "mlp_batch_2048": partial(images.classifier, batch=2048, steps=300),
    "mlp_width_16": partial(images.classifier, width=16),
    "mlp_width_512": partial(images.classifier, width=512, steps=300),
    "continue_after_200": partial(images.continued, first_steps=200),
    "lora": images.lora,
    "lora_frozen_in_tree": partial(images.lora, in_tree=True),
    "gpt_continue_on_new_data": partial(text.gpt_continued, first_steps=2000, reverse=True),
    "gru": text.gru,
    "factors_normal_1": lambda _: synthetic.factorisation(1.0),
    "vi_uniform": lambda _: synthetic.variational("uniform"),
}
