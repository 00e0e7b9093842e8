//! The loader's questions about symbols that lie outside its inputs, and the answers.

use crate::Target;

/// A symbol that the loader asks about.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'name> {
    /// Its name, as the object spells it.
    pub name: &'name str,
    /// Whether an archive member or a weak definition will be used if there is no answer. Answer
    /// such a request only with a definition that should take precedence, such as that of an
    /// earlier link.
    pub has_fallback: bool,
    /// If the fallback is a member: the number of its archive among the loader's inputs.
    pub archive: Option<usize>,
    /// Whether the fallback is a weak definition of a variable.
    pub is_weak_variable: bool,
    /// Whether the objects declare it as a thread-local variable.
    pub is_thread_local: bool,
}

/// A symbol that lies outside the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outside {
    /// In the same image, so it is called and addressed directly.
    Near(Target),
    /// At any distance. Calls go through a stub, and GOT references keep their entry, which is a
    /// `Pointer64` edge to this target. Other references are direct.
    Far(Target),
    /// A thread-local variable of another module.
    ThreadLocal(ThreadLocal),
}

/// Where a thread-local variable is. Each field is a target whose address is the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadLocal {
    /// The number of its module, for `__tls_get_addr`.
    pub module: Target,
    /// Its offset in that module's storage.
    pub offset: Target,
    /// Its distance from the thread pointer, which only the initial-exec and local-exec models and
    /// TLS descriptors need.
    pub thread_offset: Target,
}
