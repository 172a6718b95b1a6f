"""Turns kernel functions into machine code on first use, and keeps that code on disk."""

import hashlib
import inspect
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir

from nybble.backends.cpu.isa import HOST, Isa
from nybble.backends.cpu.language import LINE, VOID, Pointer
from nybble.backends.cpu.values import BUILDER, I64, Value
from nybble.cache_folder import cache_dir

Routine = Callable[..., None]

_LOCK = threading.Lock()
_LOADED: dict[str, Any] = {}  # code stays mapped for as long as its library is held here
_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def address_of(routine: Routine, isa: Isa, *constants: Hashable) -> int:
    """Compiles `routine(isa, *constants, *arguments)`. Each argument is a Pointer or an int64 Value, as annotated."""
    key = repr((routine.__module__, routine.__name__, isa, constants))
    name = f"{routine.__name__.strip('_')}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    with _LOCK:
        if name not in _LOADED:
            path = cache_dir() / "cpu" / _fingerprint() / name
            code = _read(path) or _write(path, target(isa).emit_object(optimized(name, routine, isa, *constants)))
            _LOADED[name] = _link(name, code)
        return int(_LOADED[name][name])


def optimized(name: str, routine: Routine, isa: Isa, *constants: Hashable) -> Any:
    """The LLVM module of a routine."""
    parameters = list(inspect.signature(routine).parameters.values())[1 + len(constants) :]
    module = ir.Module()
    module.triple, module.data_layout = target(isa).triple, str(target(isa).target_data)
    function = ir.Function(module, ir.FunctionType(VOID, [I64] * len(parameters)), name)
    function.attributes.add("nounwind")
    function.attributes.alignstack = LINE  # or half of the spilled vectors would cross cache lines
    builder = ir.IRBuilder(function.append_basic_block())
    token = BUILDER.set(builder)
    try:
        words = zip(parameters, map(Value, function.args), strict=True)
        routine(isa, *constants, *(Pointer.of(word) if kind.annotation is Pointer else word for kind, word in words))
    finally:
        BUILDER.reset(token)
    builder.ret_void()

    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    # Kernels come unrolled and vectorised. LLVM's full pipeline would take longer, and reorder their sums.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, binding.create_pass_builder(target(isa), binding.create_pipeline_tuning_options()))
    return parsed


@cache
def target(isa: Isa) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine, system = isa.machine or HOST, binding.get_process_triple().partition("-")[2]
    processor = "x86-64" if machine == "x86_64" else "generic"
    features = ",".join(f"+{feature}" for feature in isa.features + isa.tuning)
    return binding.Target.from_triple(f"{machine}-{system}").create_target_machine(
        processor, features, opt=3, reloc="pic", codemodel="small"
    )


def _link(name: str, code: bytes) -> Any:
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
    return library.link(_linker(), name)


@cache
def _linker() -> Any:
    return binding.create_lljit_compiler(target(Isa()), use_jit_link=True)


@cache
def _fingerprint() -> str:
    """Of all that shapes the code, other than a routine's instruction set and constants."""
    backends = Path(__file__).parents[1]
    sources = [*backends.glob("cpu/*.py"), *backends.glob("*.py"), *backends.parent.glob("formats/*.py")]
    compiler = f"{llvmlite.__version__} {binding.llvm_version_info} {binding.get_process_triple()}"
    return hashlib.sha256(b"".join([compiler.encode(), *map(Path.read_bytes, sorted(sources))])).hexdigest()[:24]


def _read(path: Path) -> bytes | None:
    """A file is its code's digest, then the code: running a damaged one would crash."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return content[_DIGEST_BYTES:]
    return None


def _write(path: Path, code: bytes) -> bytes:
    with suppress(OSError):  # without a cache, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code
