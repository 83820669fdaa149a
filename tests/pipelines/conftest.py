import os
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
sys.path.append(str(EXAMPLES))

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))  # so that importing one fails
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(
    params=[
        pytest.param(False, id="host", marks=pytest.mark.one_major),
        pytest.param(True, id="gpu", marks=pytest.mark.gpu),
    ]
)
def on_gpu(request):
    return request.param


def pytest_collection_finish():
    """Load our NVRTC first, since the peers here may be built for the other major."""
    with suppress(ck.CompileError):
        nvrtc.find()


@pytest.fixture
def torch(on_gpu):
    module = pytest.importorskip("torch")
    if on_gpu and not module.cuda.is_available():
        pytest.skip("this torch is built without CUDA")
    return module


@pytest.fixture
def smollm2():
    """The demo's model with its trained weights, which the hub may not give."""
    pytest.importorskip("tokenizers")
    from checkpoint import Checkpoint, NotFound
    from generate import MODEL
    from text.families import rename

    try:
        return Checkpoint(MODEL, rename=rename)
    except NotFound as error:
        pytest.skip(str(error))


@pytest.fixture
def chat_model(torch, tmp_path):
    """The folder of a small random Llama with a chat template; its model; its tokenizer."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = ["<s>", "?", "user", "assistant", "The", "capital", "of", "France", "is"]
    words += [f"word{n}" for n in range(91)]
    vocabulary = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    plain = tokenizers.Tokenizer(vocabulary)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ bos_token }} {{ m.role }} {{ m.content }} {% endfor %}"
    template += "{% if add_generation_prompt %}assistant{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token="<s>", chat_template=template
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path / "chat"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture
def example(on_gpu):
    """Run an example as a user would, but `without` some packages, and return what it prints."""

    def run(name, *arguments, without="torch", fails=False):
        hidden = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        result = subprocess.run(
            [sys.executable, "-c", WITHOUT, without, EXAMPLES / name, *map(str, arguments)],
            cwd=EXAMPLES,
            env=os.environ | hidden,
            capture_output=True,
            text=True,
        )
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result.stderr if fails else result.stdout

    return run


@pytest.fixture
def jax(on_gpu):
    module = pytest.importorskip("jax")
    if on_gpu and not any(metadata.distributions(name=f"jax-cuda{ck.runtime.MAJOR}-plugin")):
        pytest.skip("JAX is not built for this CUDA major, and would load another NVRTC")
    with module.default_device(module.devices("cuda" if on_gpu else "cpu")[0]):
        yield module


@pytest.fixture
def ckj(jax):
    import cuda_kernels.jax

    return cuda_kernels.jax


@pytest.fixture
def ckt(torch):
    import cuda_kernels.torch

    torch.compiler.reset()
    torch.manual_seed(0)
    return cuda_kernels.torch


@pytest.fixture
def device(on_gpu):
    return "cuda" if on_gpu else "cpu"


@pytest.fixture
def compiled(torch, on_gpu):
    """On the host, Inductor would add only a long wait for the C++ compiler."""
    backend = "inductor" if on_gpu else "aot_eager"
    return lambda function, **more: torch.compile(function, fullgraph=True, backend=backend, **more)
