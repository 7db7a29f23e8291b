"""The launcher's way to a real binary, which the interpreter does not take, and the plans' cache."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

import bipcl_kernels as bk
from bipcl_kernels.info_nce import OP
from tests.kernels.test_every_op import OPS
from tests.kernels.test_one_behaviour import Wrapper
from tests.support.ops import assert_matches


@pytest.fixture
def by_address(monkeypatch):
    """Each binary finds the tensors at the addresses that it is given, and has the interpreter run on those."""
    import triton

    from bipcl_kernels import binaries
    from bipcl_kernels.launch import ALIGNMENT, Launcher, Pointer
    from bipcl_kernels.propagate import kernel as hop_kernel
    from bipcl_kernels.propagate import segments

    current = []

    def call(self, *tensors, original=Launcher.__call__):
        current[:] = [x for x in tensors if x is not None]
        if self.launches and not self.calls:
            self._bind()
        return original(self, *tensors)

    def tensor_at(address, pointer):
        assert address % ALIGNMENT == 0
        found = (x for x in current if x.data_ptr() == address - pointer.start and x.is_contiguous())
        return pointer.view({pointer.tensor: next(found)}) if address else torch.empty(0, dtype=pointer.dtype)

    def binary(self):
        def run(x, y, z, stream, function, metadata, _metadata, _enter_hook, _exit_hook, *values):
            assert (stream, function, metadata) == ("stream", "function", "metadata")
            pairs = zip(values, self.arguments, strict=True)
            self.kernel[x, y, z](
                *(tensor_at(value, like) if isinstance(like, Pointer) else value for value, like in pairs)
            )

        return SimpleNamespace(run=run, function="function", packed_metadata="metadata")

    monkeypatch.setattr(binaries, "load", lambda device_index, launches, upcoming: list(map(binary, launches)))
    monkeypatch.setattr(Launcher, "__call__", call)
    monkeypatch.setattr(Launcher, "_interpret", lambda self, tensors: self.launches and pytest.fail("not by address"))
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda _: "stream"))
    )
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for module in (hop_kernel, segments):
        monkeypatch.setattr(module, "_launcher", module._launcher.__wrapped__)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", OPS)
def test_binaries_get_aligned_contiguous_tensors_whatever_a_plan_was_made_for(by_address, name):
    function, formula, shapes = OPS[name]
    for relayout in (
        lambda x: x,
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x.mT.contiguous().mT,
    ):
        inputs = [0.5 * torch.randn(shape) for shape in shapes]
        assert_matches(lambda *xs, change=relayout: function(*map(change, xs), backend="triton"), formula, inputs)


def test_a_known_signature_is_not_checked_again_and_any_other_is(monkeypatch):
    x, checked = torch.randn(4, 8), []
    monkeypatch.setattr(OP, "check", lambda *arguments, check=OP.check: checked.append(1) or check(*arguments))
    bk.info_nce(x, x), bk.info_nce(x + 1, x)
    assert len(checked) == 1
    for wrong in (x[:3], x.double(), x.to("meta"), x.to_sparse(), x.numpy()):
        with pytest.raises((TypeError, ValueError), match=r"\bb "):
            bk.info_nce(x, wrong)
    with pytest.raises(ValueError, match="temperature must be a positive number"):
        bk.info_nce(x, x, [0.1])


def test_torch_func_is_refused():
    with pytest.raises(RuntimeError, match=r"cannot run under a torch\.func transform"):
        torch.func.grad(lambda x: bk.info_nce(x, x))(torch.ones(2, 3))


@pytest.mark.interpreter
def test_a_gradient_without_an_address_is_unwrapped(by_address):
    x = torch.randn(24, 16, requires_grad=True)
    normed, _ = bk.add_layer_norm(x, x, torch.ones(16), backend="triton")
    incoming = torch.randn(24, 16)
    expected, actual = (torch.autograd.grad(normed, x, y, retain_graph=True) for y in (incoming, Wrapper(incoming)))
    torch.testing.assert_close(actual, expected)


def test_new_kernels_are_compiled_together_with_one_notice(monkeypatch, caplog):
    binaries = pytest.importorskip("bipcl_kernels.binaries", exc_type=ImportError)
    monkeypatch.setattr(binaries, "compiled", {})
    monkeypatch.setattr(binaries, "has_given_notice", threading.Event())

    def launches(*names, compile=lambda: "binary"):
        return [SimpleNamespace(variant=name, compile=compile) for name in names]

    monkeypatch.setattr(binaries, "QUIET_SECONDS", 600)
    binaries.load(0, launches("on disk"), [])
    assert caplog.messages == []

    monkeypatch.setattr(binaries, "QUIET_SECONDS", 0)
    for name in ("first", "second"):
        slow = launches(name, f"{name}'s backward", compile=lambda: binaries.has_given_notice.wait(60))
        assert binaries.load(0, slow[:1], upcoming=slow[1:]) == [True]
    assert caplog.messages == [binaries.NOTICE] and len(binaries.compiled) == 5
