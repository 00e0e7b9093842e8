//! The `relace` executable. All of its work is in the `cli` module.

mod cli;

/// mimalloc asks the kernel for huge pages, which spares a large rewrite nearly all of its page
/// faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::run(std::env::args_os())
}
