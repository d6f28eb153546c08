"""Takes the gradient of a convolution, after a setting that JAX refuses once it has started a device."""

import jax
import jax.numpy as jnp

jax.config.update("jax_num_cpu_devices", 3)


def loss(w, x):
    return jnp.square(jax.lax.conv(x, w, (1, 1), "SAME")).mean()


x, w = (jax.random.normal(jax.random.key(0), shape) for shape in ((2, 8, 16, 16), (8, 8, 3, 3)))
loss(w.astype(jnp.int32), x.astype(jnp.int32))
print(len(jax.devices()), jnp.linalg.norm(jax.jit(jax.grad(loss))(w, x)))
