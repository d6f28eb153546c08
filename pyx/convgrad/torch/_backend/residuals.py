"""Two savings in residual blocks, where x is used twice.

        x --> first chain --> ... --> chain with the add          x --> first chain --> ... --> chain with the add
        '-----------------------------^                                      '-- x again --------^

In training, autograd would add the two gradients of x in a pass of its own. If the second use takes x from the first
chain, as on the right, its gradient comes back to that chain, and is added as that stores its own.

In inference, the chain with the add writes over x, if nothing can read that later. It is in the cache by then, and has
no pages to fault in.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch.fx import Node

from convgrad.torch._backend.chains import Chain, chains_by_node
from convgrad.torch._backend.effects import following, is_harmless
from convgrad.torch._backend.memory_order import is_free
from convgrad.torch._backend.steps import example_of, is_ordinary, kind_of


class Savings(NamedTuple):
    """Those of one chain."""

    second_use: Node | None = None  # of its x, which is to take that from it
    overwrites_z: bool = False


def find_savings(chains: Sequence[Chain]) -> dict[Chain, Savings]:
    chain_of = chains_by_node(chains)
    return {
        chain: Savings(_find_second_use(chain, chain_of), _can_overwrite_z(chain, chain_of))
        if chain.conv in chain_of
        else Savings()
        for chain in chains
    }


def _can_overwrite_z(chain: Chain, chain_of: Mapping[Node, Chain]) -> bool:
    """A free result of a chain has no views. If only chains read it, and none saves it, it is dead after the last."""
    z = chain.operands().z
    if z not in chain_of or not (is_free(z) and is_free(chain.result)) or z is chain.operands().x:
        return False
    readers = [chain_of.get(user) for user in z.users]
    return all(each and each.result <= chain.result and not example_of(each.result).requires_grad for each in readers)


def _find_second_use(chain: Chain, chain_of: Mapping[Node, Chain]) -> Node | None:
    x = chain.operands().x
    if len(x.users) != 2 or not example_of(x).requires_grad:
        return None
    use: Node = next(user for user in x.users if user is not chain.nodes[0])
    end = _result_of(use, chain_of)
    return use if end and chain.result < end and _are_one_block(chain.result, end, chain_of) else None


def _result_of(node: Node, chain_of: Mapping[Node, Chain]) -> Node | None:
    """Of its chain. An add that is in no chain, as after an activation, stands for itself."""
    if node in chain_of:
        return chain_of[node].result
    return node if kind_of(node) == "add" and is_ordinary(node) else None


def _are_one_block(first: Node, second: Node, chain_of: Mapping[Node, Chain]) -> bool:
    """Whether x cannot change between two results, and no backward pass can reach one without the other."""
    between = takewhile(lambda node: node is not second, following(first))
    if not all(node in chain_of or is_harmless(node, []) for node in between):
        return False
    return not set(_path_from(first, chain_of)).isdisjoint(_path_from(second, chain_of))


def _path_from(result: Node | None, chain_of: Mapping[Node, Chain]) -> Iterator[Node]:
    """The result, and that of each chain or add that alone uses the one before."""
    while result is not None and example_of(result).requires_grad:
        yield result
        users = list(result.users)
        result = _result_of(users[0], chain_of) if len(users) == 1 else None
