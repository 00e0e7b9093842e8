//! The `relace` command.

mod cli;

/// It asks for huge pages, which spares a large rewrite nearly all of its page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::run(std::env::args_os())
}
