//! Symbol names as their source spells them.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// The limit on a demangled name. Back-references in the mangling let a short symbol expand to
/// megabytes of text.
const LONGEST_NAME: usize = 2000;

/// Takes text up to the limit, and then fails, which stops the demangler.
#[derive(Default)]
struct LimitedText {
    text: String,
    is_cut: bool,
}

impl Write for LimitedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = text.floor_char_boundary(LONGEST_NAME - self.text.len());
        self.text.push_str(&text[..room]);
        self.is_cut |= room < text.len();
        if self.is_cut { Err(fmt::Error) } else { Ok(()) }
    }
}

/// The C++ or Rust name that `symbol` encodes, cut to 2000 bytes. Any other name stays as it is.
///
/// ```
/// assert_eq!(relace_linker::demangle("_ZN4llvm4sortEPii"), "llvm::sort(int*, int)");
/// assert_eq!(relace_linker::demangle("main"), "main");
/// ```
pub fn demangle(symbol: &str) -> Cow<'_, str> {
    if !symbol.starts_with("_Z") && !symbol.starts_with("_R") {
        return symbol.into();
    }
    let (name, version) = symbol.split_at(symbol.find('@').unwrap_or(symbol.len()));
    // These suffixes only keep the names of static functions apart.
    let suffix = [".__uniq.", ".llvm."]
        .iter()
        .filter_map(|it| name.find(it))
        .min();
    let name = suffix
        .filter(|_| !name.contains(".cold"))
        .map_or(name, |start| &name[..start]);
    let mut limited = LimitedText::default();
    // Rust's legacy mangling is also valid C++ mangling. Its names are recognised by the hash that
    // ends them, which starts with `17h`.
    let rust = rustc_demangle::try_demangle(name).ok();
    let written =
        if let Some(rust) = rust.filter(|_| name.starts_with("_R") || name.contains("17h")) {
            write!(limited, "{rust:#}")
        } else if let Ok(cpp) = cpp_demangle::Symbol::new(name) {
            // A template's return type would come first, and hide the name in a narrow column.
            cpp.structured_demangle(&mut limited, &DemangleOptions::new().no_return_type())
        } else {
            Err(fmt::Error)
        };
    match (written, limited.is_cut) {
        (_, true) => (limited.text + "...").into(),
        (Ok(()), _) => (limited.text + version).into(),
        (Err(_), _) => symbol.into(),
    }
}
