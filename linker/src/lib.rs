//! An in-process, JIT-style linker for x86-64.
