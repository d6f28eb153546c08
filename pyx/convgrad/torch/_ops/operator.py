"""Makes a PyTorch operator of an operation's parts, and calls it by the shortest route that is safe.

An operation states three named tuples: its input tensors, its options, and its result tensors.

    operator(inputs, options)      through the dispatcher if anything has to see the call, and otherwise as
    operator.plan(inputs, options)
        .apply(inputs)             with autograd, listed in the report; which calls
        .run(inputs)               new results, which the kernel fills
        .apply_and_fork(inputs)    `apply`, for a first input that is used a second time
        .run_into(inputs, result)  `run`, into a tensor that is no longer needed

With cold caches, as they are between the layers of a network, the dispatcher's round trips take as long as a small
convolution. So a plan does all that depends only on shapes, strides, types and options, once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from convgrad import __version__
from convgrad.torch._bridge import hidden_from_compiler, signature_of
from convgrad.torch._interception import has_tangent, is_intercepted
from convgrad.torch._ops.schema import Names, Schema
from convgrad.torch._private import bare_apply, is_gradient_needed, is_in_forward_mode
from convgrad.torch._records import WithNewResults
from convgrad.torch._report import open_reports, recorded

Inputs = TypeVar("Inputs", bound=NamedTuple)
Options = TypeVar("Options", bound=NamedTuple)
Results = TypeVar("Results", bound=NamedTuple)
Kernel = Callable[[Inputs, Results], None]

_MOST_PLANS = 4096
_plans: dict[bytes, "Plan[Any, Any]"] = {}


class Derivative(NamedTuple):
    """In both functions `ctx` is autograd's, and has the call's `options`."""

    save: Callable[[Any, Any, Any], None]
    """Takes `ctx`, the inputs and the results, and saves what `backward` needs."""
    backward: Callable[..., Any]
    """Takes `ctx`, the names of the inputs whose gradients are wanted, and a record of results with their gradients.

    It returns a record of inputs with theirs. If it calls only operators, there is a derivative of every order.
    For `Plan.apply_and_fork` it also takes `added`, a tensor to add to the gradient of the first input.
    """
    of_first_result_only: bool = False
    """The other results are then state for `backward`, and only `Operator.dispatch` is sure to return them."""


class Updates(NamedTuple):
    """The inputs that a kernel writes to, such as running statistics, and under which options it does."""

    names: Names = ()
    happen: Callable[[Any], bool] = lambda _options: False


class Operator(Generic[Inputs, Options, Results]):
    """``torch.ops.convgrad.<name>``.

    Parameters
    ----------
    new_results
        Returns the results, empty; None for those that the call has not. It reads no values, and so is the fake kernel
        for tracing too.
    plan_kernel
        Returns the function that fills the results, for any inputs with the shapes, strides and types of those given.
        It keeps none of them.
    derivative
        Without one, differentiating the operator raises an error.
    updates
        ``torch.library`` differentiates no operator that writes to its inputs. So the registered one updates copies and
        returns them after its results, and `dispatch` copies them back.
    flops
        For ``FlopCounterMode``. It takes the three records, with shapes in the place of tensors.
    label
        What a report shows after the name.
    """

    def __init__(
        self,
        name: str,
        input_type: type[Inputs],
        option_type: type[Options],
        result_type: type[Results],
        *,
        new_results: Callable[[Inputs, Options], Results],
        plan_kernel: Callable[[Inputs, Options], Kernel[Inputs, Results]],
        derivative: Derivative | None = None,
        updates: Updates | None = None,
        flops: Callable[[Any, Options, Any], int] | None = None,
        label: Callable[[Options], str] = lambda _options: "",
    ) -> None:
        self.name, self.new_results, self.plan_kernel, self.label = name, new_results, plan_kernel, label
        self._input_type: Any = input_type
        self._result_type: Any = result_type
        self._input_schema, self._option_schema = Schema(input_type), Schema(option_type)
        self._derivative, self._updates = derivative or _NO_DERIVATIVE, updates or Updates()
        self._result_count = len(result_type._fields)
        self._differentiable_count = 1 if self._derivative.of_first_result_only else self._result_count
        self._registered = self._register(flops)
        self._function = self._make_function(self._forward, self._backward, hides_gradient=False)
        self._function_with_hidden_gradient = self._make_function(self._forward, self._backward, hides_gradient=True)
        self._forking_function = self._make_function(
            self._forward_and_fork, self._backward_of_fork, hides_gradient=True
        )

    def __call__(self, inputs: Inputs, options: Options) -> Results:
        if is_intercepted(inputs):
            return self.dispatch(inputs, options)
        return self.plan(inputs, options).apply(inputs)

    def plan(self, inputs: Inputs, options: Options) -> "Plan[Inputs, Results]":
        key = signature_of(self.name, inputs, options)
        if key is None:
            return Plan(self, inputs, options)
        if (plan := _plans.get(key)) is None:
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            plan = _plans[key] = Plan(self, inputs, options)
        return plan

    def dispatch(self, inputs: Inputs, options: Options) -> Results:
        """Calls the registered operator, which the compiler, tracers, modes and subclasses see."""
        if has_tangent(*inputs):  # PyTorch would drop it without a word
            raise NotImplementedError(
                "an operand has a forward-mode tangent; convgrad differentiates in reverse mode only"
            )
        outputs = self._as_tuple(self._registered(*inputs, *self._option_schema.flatten(options), __version__))
        if self._updates.names and self._updates.happen(options):
            for name, updated in zip(self._updates.names, outputs[self._result_count :], strict=True):
                if getattr(inputs, name) is not None:
                    getattr(inputs, name).copy_(updated)
        return self._result_type(*outputs[: self._result_count])  # type: ignore[no-any-return]

    # ---- The registered operator

    def _register(self, flops: Callable[[Any, Options, Any], int] | None) -> Any:
        def kernel(*arguments: Any) -> Any:
            return self._call_on_copies(
                arguments, lambda inputs, options: self.plan(inputs, options).run_listed(inputs)
            )

        def fake(*arguments: Any) -> Any:
            return self._call_on_copies(arguments, self.new_results)

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            record, ctx.options = self._read(inputs)
            outputs = self._as_tuple(output)
            ctx.mark_non_differentiable(*[each for each in outputs[self._differentiable_count :] if each is not None])
            self._derivative.save(ctx, record, self._result_type(*outputs[: self._result_count]))

        def count_flops(*arguments: Any, out_shape: Any) -> int:
            assert flops is not None
            return flops(*self._read(arguments), self._result_type(*self._as_tuple(out_shape)[: self._result_count]))

        # The compiler's cache on disk outlives an upgrade. It finds a backward graph by the forward one, and would
        # call an operator with the arguments of an older release. So each call names its release, which nothing reads.
        flat = [*self._input_schema.parameters, *self._option_schema.parameters, ("str", "release")]
        parameters = ", ".join(map(" ".join, flat))
        outputs = ", ".join(["Tensor"] * (self._result_count + len(self._updates.names)))
        definition = torch.library.custom_op(
            f"convgrad::{self.name}", kernel, mutates_args=(), schema=f"({parameters}) -> ({outputs})"
        )
        definition.register_fake(fake)
        definition.register_autograd(self._backward, setup_context=setup_context)
        registered = getattr(torch.ops.convgrad, self.name)
        if flops is not None:
            register_flop_formula(registered)(count_flops)
        return registered.default

    def _read(self, arguments: Sequence[Any]) -> tuple[Inputs, Options]:
        remaining = iter(arguments)
        return self._input_schema.read(remaining), self._option_schema.read(remaining)

    def _as_tuple(self, output: Any) -> Any:
        """An operator with one result returns it bare."""
        return output if self._result_count + len(self._updates.names) > 1 else (output,)

    def _call_on_copies(self, arguments: Sequence[Any], function: Callable[[Inputs, Options], Results]) -> Any:
        inputs, options = self._read(arguments)
        copies = {}
        if self._updates.happen(options):
            given = {name: getattr(inputs, name) for name in self._updates.names}
            copies = {name: tensor.clone() for name, tensor in given.items() if tensor is not None}
            inputs = inputs._replace(**copies)
        outputs = *function(inputs, options), *map(copies.get, self._updates.names)
        return outputs if len(outputs) > 1 else outputs[0]

    # ---- Autograd

    def _make_function(self, forward: Callable[..., Any], backward: Callable[..., Any], hides_gradient: bool) -> Any:
        """The same kernel and derivative as a bare ``autograd.Function``.

        It takes each input for autograd to see, and then their record and its plan.
        """

        def unbound(ctx: Any, *gradients: Tensor | None) -> Any:  # compiled autograd takes no bound method
            return backward(ctx, *gradients)

        chosen = hidden_from_compiler(backward) if hides_gradient else unbound
        members = {"forward": staticmethod(forward), "backward": staticmethod(chosen)}
        return bare_apply(type(f"convgrad::{self.name}", (torch.autograd.Function,), members))

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        inputs, plan = arguments[-2:]
        results, ctx.options = plan.run_listed(inputs), plan.options
        self._derivative.save(ctx, inputs, results)
        return results[: self._differentiable_count]

    def _backward(self, ctx: Any, *gradients: Tensor | None, **added: Tensor) -> tuple[Tensor | None, ...]:
        wanted = _wanted_gradients(ctx, self._input_type._fields)
        given = self._result_type(*gradients[: self._differentiable_count])
        found = self._derivative.backward(ctx, wanted, given, **added)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    def _forward_and_fork(self, ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        (result,) = self._forward(ctx, *arguments)
        ctx.set_materialize_grads(False)
        return result, arguments[0].detach()

    def _backward_of_fork(self, ctx: Any, gradient: Tensor | None, second: Tensor | None) -> tuple[Tensor | None, ...]:
        """`second` is what the first input gets from its second use."""
        if gradient is None:
            return second, *[None] * (len(ctx.needs_input_grad) - 1)
        if second is None or not _wanted_gradients(ctx, self._input_type._fields[:1]):
            return self._backward(ctx, gradient)
        if not torch.is_grad_enabled():
            return self._backward(ctx, gradient, added=second)
        first, *others = self._backward(ctx, gradient)
        return first + second, *others


class Plan(Generic[Inputs, Results]):
    """An operator with its options, for inputs like those given. Nothing may intercept its calls.

    `like` gives the results other strides or types than the operator's own. With `hides_gradient` the compiler never
    follows the backward pass of `apply`.
    """

    def __init__(
        self,
        operator: Operator[Inputs, Any, Results],
        inputs: Inputs,
        options: Any,
        *,
        like: Results | None = None,
        hides_gradient: bool = False,
    ) -> None:
        examples = operator.new_results(inputs, options) if like is None else like
        self.options, self._kernel = options, operator.plan_kernel(inputs, options)
        self._name = operator.name + operator.label(options)
        self._function = operator._function_with_hidden_gradient if hides_gradient else operator._function
        self._forking_function = operator._forking_function
        self.input_type = type(inputs)
        self._result_type: Any = type(examples)
        # The small ones first. In the other order glibc's heap fragments, by a sixth in MobileNetV2.
        given = {name: example for name, example in examples._asdict().items() if example is not None}
        allocators = {name: allocator_like(given[name]) for name in sorted(given, key=lambda name: given[name].nbytes)}
        self.run: Callable[[Inputs], Results] = WithNewResults(self._kernel, self._result_type, allocators)

    def run_listed(self, inputs: Inputs) -> Results:
        return recorded(self._name, None, self.run, (inputs,)) if open_reports else self.run(inputs)

    def run_into(self, inputs: Inputs, result: Tensor) -> Tensor:
        """For a plan with one result. It is listed in the report, and autograd does not see it."""
        recorded(self._name, None, self._kernel, (inputs, self._result_type(result)))
        return result

    def apply(self, inputs: Inputs) -> Results:
        # The Function raises an error for a forward-mode tangent, which the kernel alone would drop.
        if needs_gradient(inputs) or is_in_forward_mode():
            return self._result_type(*self._function(*inputs, inputs, self))  # type: ignore[no-any-return]
        return self.run_listed(inputs)

    def apply_and_fork(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The first result, and a stand-in for the first input. Its gradient is added as that input's is stored."""
        return self._forking_function(*inputs, inputs, self)  # type: ignore[no-any-return]


def allocator_like(example: Tensor) -> Callable[[], Tensor]:
    """The quickest way to new tensors of its kind."""
    shape, strides = tuple(example.shape), example.stride()
    return functools.partial(torch.empty_strided, shape, strides, dtype=example.dtype, device=example.device)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    """Whether autograd records a call on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _wanted_gradients(ctx: Any, inputs: Names) -> Names:
    """``needs_input_grad`` says only which could be wanted: ``autograd.grad(y, x)`` has no use for a filter's."""
    needed = [name for name, is_needed in zip(inputs, ctx.needs_input_grad[: len(inputs)], strict=True) if is_needed]
    if torch.compiler.is_compiling():
        return needed
    nodes = [node for node, _ in ctx.next_functions if node is not None][: len(needed)]
    return [name for name, node in zip(needed, nodes, strict=True) if is_gradient_needed(node)]


def _refuse_derivative(*_arguments: object) -> None:
    raise NotImplementedError("a traced gradient of a fused norm has no derivative; trace it with create_graph=True")


_NO_DERIVATIVE = Derivative(save=lambda _ctx, _inputs, _results: None, backward=_refuse_derivative)
