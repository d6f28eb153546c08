"""Finds the inputs of residual blocks, whose two gradients autograd would add in a pass of its own.

        x --> first chain --> ... --> chain with the add          x --> first chain --> ... --> chain with the add
        '-----------------------------^                                      '-- x again --------^

If the second use takes x from the first chain, as on the right, its gradient comes back to that chain, and is added as
that stores its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from torch.fx import Node

from convgrad.torch._backend.chains import Chain
from convgrad.torch._backend.effects import following, is_harmless
from convgrad.torch._backend.steps import example_of


def find_second_uses(chains: Sequence[Chain]) -> dict[Chain, Node]:
    """For each such first chain, the node that makes the second use of its x."""
    chain_of = {node: chain for chain in chains if not chain.obstacle for node in chain.nodes}
    found = {}
    for chain in chains:
        x = chain.operands().x
        if chain.conv is None or chain.obstacle or len(x.users) != 2 or not example_of(x).requires_grad:
            continue
        (use,) = (user for user in x.users if user is not chain.nodes[0])
        other = chain_of.get(use)
        if other is not None and chain.result < other.result and _are_one_block(chain, other, chain_of):
            found[chain] = use
    return found


def _are_one_block(first: Chain, second: Chain, chain_of: Mapping[Node, Chain]) -> bool:
    """Whether x cannot change between the two, and no backward pass can reach one without the other."""
    between = takewhile(lambda node: node is not second.result, following(first.result))
    if not all(node in chain_of or is_harmless(node, []) for node in between):
        return False
    return not set(_path_from(first, chain_of)).isdisjoint(_path_from(second, chain_of))


def _path_from(chain: Chain | None, chain_of: Mapping[Node, Chain]) -> Iterator[Chain]:
    """The chain, and each that alone uses the result of the one before."""
    while chain is not None and example_of(chain.result).requires_grad:
        yield chain
        users = list(chain.result.users)
        chain = chain_of.get(users[0]) if len(users) == 1 else None
