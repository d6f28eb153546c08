"""The Python examples in the README and the manual run."""

import pytest

from support.docs import ROOT, pages, run_page

PAGES = pages(of_adapters=False)


def test_the_readme_has_an_example():
    assert ROOT / "README.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_page(page, tmp_path)
