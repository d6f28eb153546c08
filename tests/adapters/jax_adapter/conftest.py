import logging

import jax
import pytest

jax.config.update("jax_enable_x64", True)


@pytest.fixture
def lowered(caplog):
    """What has become of each convolution since the last call: the operation that it runs as, or why XLA keeps it."""
    caplog.set_level(logging.DEBUG, "convgrad.jax")

    def since():
        messages = [record.getMessage() for record in caplog.records if record.name == "convgrad.jax"]
        caplog.clear()
        return [message.split("runs as ")[-1].split("stays with XLA: ")[-1] for message in messages]

    return since
