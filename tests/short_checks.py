"""A short use of each package, for environments that have no test tools: python short_checks.py NAME ..."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from numba import cuda

from workbench import lab, launch, lm, mining, operators, spiking, tensor


def check_launch():
    @launch.kernel
    def count(x: launch.Out[np.int32]):
        x[cuda.grid(1)] = cuda.grid(1)

    x = np.zeros(4, np.int32)
    count.launch(x, grid=1, block=4)
    assert x.tolist() == [0, 1, 2, 3]
    assert count.report(x).registers > 0


def check_tensor():
    x = tensor.array([[1.0, 2.0]], "bfloat16")
    square = tensor.elementwise(lambda x: x * x)
    assert tensor.to_numpy(tensor.gemm(square(x), x)).tolist() == [[9]]


def check_chat():
    """With a tokenizer that the tokenizers package reads, as a pretrained model's is."""
    config = lm.Config(vocab_size=257, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    lm.Model(config).save("model")
    described = json.loads(Path("model/tokenizer.json").read_text())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    described["added_tokens"] = [{"id": 256, "content": "<end>", "special": True, **flags}]
    Path("model/tokenizer.json").write_text(json.dumps(described))
    model = lm.load("model")
    model.tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    question = [{"role": "user", "content": "Hi"}]
    assert model.tokenizer.encode_chat(question).tolist() == [*b"user:Hi", 256, *b"assistant:"]
    lm.Trainer(model, [[*question, {"role": "assistant", "content": "Yes"}]] * 4, total_steps=60, lr=0.02).run()
    assert model.generate(question, 3) == "Yes"


def check_spiking():
    net = spiking.Network(dt_ms=0.1)
    net.population("cells", 2, model=spiking.LIF, I_e=1000.0)
    recording = spiking.Simulator(net).run(200)
    spikes = recording.spikes("cells")[["step", "neuron"]].to_numpy()
    assert len(spikes) and len(recording.to_neo().segments[0].spiketrains) == 2
    for name, options in ("spikes.h5", {"time_per_step": 0.1}), ("spikes.csv", {}):
        spiking.write_spikes(name, spikes, **options)
        assert np.array_equal(spiking.read_spikes(name, **options)[["step", "neuron"]], spikes)


def check_mining():
    assert mining.Miner().search(mining.Job(bytes(76), 100, variant="sha256d"), end=10**5).nonce is not None


def check_operators():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    @operators.operator("mine", "Negate", inputs=[np.float32], outputs=[np.float32])
    def negate(node):
        return lambda context: np.negative(context.input(0), out=context.output(0, context.input(0).shape))

    text = '<ir_version: 9, opset_import: ["": 17, "mine": 1]> main (float[N] x) => (float[N] y) { y = mine.Negate(x) }'
    options = onnxruntime.SessionOptions()
    operators.register(options, negate)
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
    assert session.run(None, {"x": np.float32([1])})[0].tolist() == [-1]


def decay(rate: float = 0.5):
    for step in range(3):
        yield {"step": step, "left": rate**step}


def check_lab():
    from distributed import Client

    assert lab.panel(decay).wait().metrics["left"].tolist() == [1, 0.5, 0.25]
    with Client(n_workers=1, processes=False, dashboard_address=None) as client:
        assert lab.sweep(decay, {"rate": [1.0, 2.0]}, executor=client)["left"].tolist() == [1, 4]
    lab.browser()


def check_torch():
    import torch

    from workbench.tensor import torch as fused

    x, weight = torch.randn(2, 8, requires_grad=True), torch.ones(8)
    forms = fused.rmsnorm, torch.compile(fused.rmsnorm, fullgraph=True, backend="aot_eager")
    wanted = torch.nn.functional.rms_norm(x, (8,), weight, 1e-5)
    for got in (form(x, weight) for form in forms):
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(each[0, 0], x, retain_graph=True) for each in (got, wanted)))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[f"check_{name}"]()
