"""A transformer's MLP under `jax.jit`, from our ops and JAX's own."""

from typing import Any

import jax

import cuda_kernels as ck
import cuda_kernels.jax as ckj


@ckj.fuse
def to_int8(x: Any, norm: Any) -> Any:
    return ck.quantize(ck.rms_norm(x, norm), "int8")


def ours(x: Any, norm: Any, gate_up: Any, down: Any) -> Any:
    (q, x_scale), (weight, weight_scale) = to_int8(x, norm), ckj.quantize(gate_up, "int8")
    h = ckj.linear(q, weight, x_scale=x_scale, weight_scale=weight_scale, activation="swiglu")
    return jax.numpy.tanh(ckj.linear(h, down, residual=x))


def plain(x: Any, norm: Any, gate_up: Any, down: Any) -> Any:
    h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * norm
    gate, up = jax.numpy.split(h @ gate_up.T, 2, -1)
    return jax.numpy.tanh(x + (jax.nn.silu(gate) * up) @ down.T)


def main() -> None:
    shapes = {(64, 256): 1, (256,): 1, (1024, 256): 1 / 16, (256, 512): 1 / 23}
    keys = jax.random.split(jax.random.key(0), 4)
    arrays = [
        scale * jax.random.normal(key, shape, "bfloat16")
        for key, (shape, scale) in zip(keys, shapes.items(), strict=True)
    ]
    got, expected = jax.jit(ours)(*arrays), plain(*(each.astype("float32") for each in arrays))
    distance = jax.numpy.linalg.norm(got - expected) / jax.numpy.linalg.norm(expected)
    print(f"On {got.device}, int8 is {distance:.1%} from JAX's float32.")


if __name__ == "__main__":
    main()
