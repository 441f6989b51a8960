"""ONNX Runtime and OpenVINO, on an encoder that is exported to ONNX."""

import contextlib
import importlib
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilewright._tools.bench.encoder import EncoderProblem
from tilewright._tools.bench.race import Contender, repeating


def _attend(module: Any, x: Any, mask: Any) -> Any:
    """BERT's attention, in the form that ONNX Runtime fuses. It does not know transformers' own."""
    heads, size = module.num_attention_heads, module.attention_head_size
    query, key, value = (
        own.view(*own.shape[:2], heads, size).permute(0, 2, 1, 3)
        for own in (module.query(x), module.key(x), module.value(x))
    )
    scores = query @ key.transpose(-1, -2) / size**0.5 + mask
    out = (scores.softmax(-1) @ value).permute(0, 2, 1, 3)
    return out.reshape(*out.shape[:2], heads * size)


class Exported:
    """A model's ONNX files, which last as long as this does."""

    def __init__(self, model: Any) -> None:
        import torch

        class States(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, ids: Any, mask: Any) -> Any:
                added = (1.0 - mask.unsqueeze(1).unsqueeze(2).to(torch.float32)) * -10000.0
                positions = model.embeddings.position_ids[:, : ids.shape[1]]
                x = model.embeddings(ids, torch.zeros_like(ids), positions)
                for layer in model.encoder.layer:
                    x = layer.attention.output(_attend(layer.attention.self, x, added), x)
                    x = layer.output(layer.intermediate(x), x)
                return x

        self._config, self._folder = model.config, tempfile.TemporaryDirectory()
        self.plain = Path(self._folder.name) / "plain.onnx"
        example = torch.ones(2, 8, dtype=torch.int64)
        with _quietly():
            torch.onnx.export(
                States().eval(),
                (example, example.clone()),
                self.plain,
                input_names=["ids", "mask"],
                output_names=["states"],
                dynamic_axes={
                    name: {0: "batch", 1: "length"} for name in ("ids", "mask", "states")
                },
                opset_version=17,
                dynamo=False,
            )

    def fused(self) -> Path:
        from onnxruntime.transformers.optimizer import optimize_model

        if not (path := self.plain.with_stem("fused")).exists():
            sizes = self._config.num_attention_heads, self._config.hidden_size
            with _quietly():
                optimize_model(str(self.plain), "bert", *sizes).save_model_to_file(str(path))
        return path

    def int8(self, source: Path) -> Path:
        """ONNX Runtime's dynamic quantisation, with a scale for each row of a weight."""
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        if not (path := source.with_stem(f"{source.stem}_int8")).exists():
            kinds, options = ["MatMul", "Attention"], {"DefaultTensorType": onnx.TensorProto.FLOAT}
            with _quietly():
                quantize_dynamic(source, path, kinds, per_channel=True, extra_options=options)
        return path


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


_exported = lru_cache(maxsize=1)(Exported)


def _contender(
    name: str, problem: EncoderProblem, run: Callable[[dict[str, Any]], Any]
) -> Contender:
    inputs = {"ids": problem.ids, "mask": problem.mask}
    return Contender(name, repeating(lambda _: run(inputs)), 1, lambda: run(inputs)[0])


class OnnxRuntime:
    name, module = "ONNX Runtime", "onnxruntime"

    def __init__(self, threads: int) -> None:
        self._library, self._threads = importlib.import_module(self.module), threads
        self.version = str(self._library.__version__)

    def session(self, path: Path) -> Callable[[dict[str, Any]], Any]:
        options = self._library.SessionOptions()
        options.intra_op_num_threads = self._threads
        session = self._library.InferenceSession(path, options, ["CPUExecutionProvider"])
        types = {one.name: one.type[len("tensor(") : -1] for one in session.get_inputs()}
        return lambda inputs: session.run(
            None, {key: inputs[key].astype(types[key], copy=False) for key in types}
        )

    def contenders(self, problem: EncoderProblem) -> Iterator[Contender]:
        """It has no bfloat16 on x86."""
        if problem.precision != "bf16":
            files = _exported(problem.model)
            for path in (files.plain, files.fused()):
                own = files.int8(path) if problem.precision == "int8" else path
                yield _contender(self.name, problem, self.session(own))


class OpenVino:
    name, module = "OpenVINO", "openvino"

    def __init__(self, threads: int) -> None:
        library = importlib.import_module(self.module)
        self._core, self._threads = library.Core(), threads
        self.version = str(library.__version__).partition("-")[0]

    def contenders(self, problem: EncoderProblem) -> Iterator[Contender]:
        """Its int8 needs calibration data, so that row has its fastest floats instead."""
        has_bf16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precision = "bf16" if has_bf16 and problem.precision != "f32" else "f32"
        options = {"INFERENCE_NUM_THREADS": self._threads, "INFERENCE_PRECISION_HINT": precision}
        model = self._core.compile_model(_exported(problem.model).plain, "CPU", options)
        request = model.create_infer_request()
        yield _contender(
            self.name,
            problem,
            lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True),
        )


def find(threads: int) -> list[OnnxRuntime | OpenVino]:
    """Both need the `onnx` package, for the export."""
    is_there = importlib.util.find_spec
    return [
        peer(threads)
        for peer in (OnnxRuntime, OpenVino)
        if is_there("onnx") and is_there(peer.module)
    ]
