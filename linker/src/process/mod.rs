//! Links into the running process. It needs glibc on x86-64 Linux.
//!
//! `unsafe` is confined to `memory`, `host`, `carrier`, `running`, `debugger` and `file`, and to the
//! calls that hand a caller's promise on to them.

mod carrier;
mod debugger;
mod elf;
mod file;
mod host;
mod memory;
mod running;
mod runtime;
mod session;
mod thread_local;

pub use file::InputFile;
pub use memory::Memory;
pub use running::Main;
pub use session::{LinkId, Pending, Session};
