//! Files that check, sign or index their own bytes as a whole, so that any rewrite breaks them.
//!
//! Nothing in their code need show it, so each kind is known by a name, or by a checksum file that
//! lies beside it. Where only a part of a file is protected, [`super::runtimes`] says which.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use memchr::memmem;
use object::elf;

use super::payload;
use crate::binary::{Elf, SymbolFacts, SymbolTable};

/// Sections that hold a signature or a keyed hash of the file: those of libgcrypt, AppImage,
/// Solaris's `elfsign`, `bsign` and similar tools. One that is all zeros is only reserved.
const SIGNATURE_SECTIONS: [&str; 7] = [
    ".note.fdo.integrity",
    ".sha256_sig",
    ".SUNW_signature",
    ".signature",
    ".note.signature",
    ".sig",
    "signature",
];
/// How the kernel's `sign-file` ends a signature that it appends.
const APPENDED_SIGNATURE: &[u8] = b"~Module signature appended~\n";
/// The values of the first byte of a `security.ima` attribute that mark a signature, as opposed to
/// a hash that the kernel brings up to date by itself.
const IMA_SIGNATURES: [u8; 2] = [3, 6];

/// Refuses, with the cause, a file that would stop working if it were rewritten. `path` is where
/// the file lies.
pub(in crate::binary) fn check_whole_file(file: &Elf, path: &Path) -> Result<()> {
    let exports = SymbolTable::read(file, elf::SHT_DYNSYM);
    if let Some(checksum) = checksum_beside(file, &exports, path) {
        bail!("it checks itself against {}", checksum.display());
    }
    ensure!(
        !(defines(&exports, b"OSSL_provider_init") == Some(true)
            && has_text(file, b"module-mac\0")),
        "OpenSSL's FIPS module: it checks a hash of its own file"
    );
    ensure!(
        !is_signed(file, path),
        "it is signed, and a rewrite would void the signature; sign it afterwards"
    );
    ensure!(
        file.section("__managedcode").is_none()
            && defines(&exports, b"DotNetRuntimeDebugHeader") != Some(true),
        "a .NET Native AOT file: its runtime keeps its own tables of code addresses"
    );
    ensure!(
        !profiles_itself(file, &exports),
        "built with -pg: gprof counts only code that lies below etext; build it without that flag"
    );
    ensure!(
        !payload::is_found_by_offset(file),
        "it finds its appended payload by an offset in the file, which a rewrite would change; \
         rewrite it before the payload is added"
    );
    Ok(())
}

/// Returns `Some(true)` if `table` defines `name`, `Some(false)` if it imports it, and `None` if it
/// has no such symbol.
fn defines(table: &SymbolTable, name: &[u8]) -> Option<bool> {
    // The string table is searched much faster than the symbols, and nearly always lacks the name.
    memmem::find(table.strings, name)?;
    let symbol = table.symbols.iter().find(|it| table.name(it) == name)?;
    Some(symbol.section().is_some())
}

fn has_text(file: &Elf, text: &[u8]) -> bool {
    (file.section(".rodata")).is_some_and(|it| memmem::find(it.data, text).is_some())
}

/// Finds a file that holds this one's checksum. NSS keeps `libx.chk` beside `libx.so`. GnuTLS,
/// libgcrypt and others keep `.libx.so.1.hmac` there, under the file's name or its soname, and
/// fipscheck also looks in a folder of its own.
fn checksum_beside(file: &Elf, exports: &SymbolTable, path: &Path) -> Option<PathBuf> {
    let real = path.canonicalize().ok()?;
    let soname = file
        .dynamic_entry(elf::DT_SONAME)
        .map(|(_, offset)| exports.string(offset as usize));
    let soname = soname.map(|name| real.with_file_name(OsStr::from_bytes(name)));
    let candidates = [path, &real]
        .into_iter()
        .chain(soname.as_deref())
        .flat_map(|path| {
            let hmac = path.with_added_extension("hmac");
            let name = hmac.file_name().unwrap_or_default();
            let hidden = path.with_file_name(OsString::from_iter([".".as_ref(), name]));
            let in_folder = path.with_file_name("fipscheck").join(name);
            let is_library = path.extension().is_some_and(|it| it == "so");
            let chk = if is_library {
                path.with_extension("chk")
            } else {
                path.with_added_extension("chk")
            };
            [chk, hidden, in_folder, hmac]
        });
    // Beside a program, a `.chk` file is more likely a checkpoint.
    let is_checksum =
        |it: &PathBuf| !(file.is_program() && it.extension().is_some_and(|it| it == "chk"));
    candidates
        .into_iter()
        .find(|it| is_checksum(it) && it.is_file())
}

fn is_signed(file: &Elf, path: &Path) -> bool {
    let mut sections = SIGNATURE_SECTIONS
        .iter()
        .filter_map(|name| file.section(name));
    let mut attribute = [0u8; 4096];
    let has_attribute = rustix::fs::getxattr(path, "security.ima", &mut attribute[..]).is_ok();
    sections.any(|it| {
        it.data.iter().any(|&byte| byte != 0) && (it.kind == elf::SHT_NOTE || !it.is_loaded())
    }) || file.payload().ends_with(APPENDED_SIGNATURE)
        || (has_attribute && IMA_SIGNATURES.contains(&attribute[0]))
}

/// Whether the program was built with `-pg`. Its start-up code then hands the bounds of the
/// original code to `__monstartup`. A static program is known by the strings of that function.
fn profiles_itself(file: &Elf, exports: &SymbolTable) -> bool {
    let is_static = || file.segments.iter().all(|it| it.kind != elf::PT_INTERP);
    file.is_program()
        && (defines(exports, b"__monstartup") == Some(false)
            || (is_static() && has_text(file, b"GMON_OUT_PREFIX\0") && has_text(file, b"gmon.out")))
}
