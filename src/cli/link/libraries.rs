//! Finds the files that a command line's paths and `-l` names stand for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use relace::linker::{Arch, InputFile};

/// This has a folder for each target, which in turn has one for each release of GCC.
const GCC_FOLDER: &str = "/usr/lib/gcc";
/// How deep linker scripts may nest, which stops a script that names itself.
const MAX_NESTING: usize = 8;
/// The offset of `e_type` in an ELF header, and the bytes of `ET_DYN`.
const SHARED_TYPE: (usize, &[u8]) = (16, &[3, 0]);

/// The files of a link, in the order in which they were added.
#[derive(Default)]
pub(super) struct LinkInputFiles {
    folders: Vec<PathBuf>,
    /// Objects and archives, each with whether all its members are wanted.
    pub(super) inputs: Vec<(InputFile, bool)>,
    /// Shared libraries, each with how many of the inputs come before it.
    pub(super) shared: Vec<(PathBuf, usize)>,
}

impl LinkInputFiles {
    /// Libraries are looked for in `folders`, then where a C compiler would look.
    pub(super) fn new(folders: &[PathBuf]) -> Self {
        let folders = folders.iter().cloned().chain(newest_gcc());
        Self {
            folders: folders.chain(system_folders()).collect(),
            ..Self::default()
        }
    }

    pub(super) fn add_path(&mut self, path: &Path, is_whole: bool) -> Result<()> {
        self.add(path, is_whole, 0)
    }

    pub(super) fn add_library(&mut self, name: &str) -> Result<()> {
        self.add(&self.library(name)?, false, 0)
    }

    /// Adds `libgcc.a`, if there is one. Compilers call its routines for 128-bit division and
    /// `__builtin_cpu_supports`, among others.
    pub(super) fn add_compiler_support(&mut self) -> Result<()> {
        let archive = self.search(&["libgcc.a"]);
        archive.map_or(Ok(()), |path| self.add_path(&path, false))
    }

    fn search(&self, names: &[impl AsRef<Path>]) -> Option<PathBuf> {
        let folders = self.folders.iter();
        let mut paths = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
        paths.find(|path| path.is_file())
    }

    fn library(&self, name: &str) -> Result<PathBuf> {
        let names = match name.strip_prefix(':') {
            Some(exact) => vec![exact.to_owned()],
            None => vec![format!("lib{name}.so"), format!("lib{name}.a")],
        };
        let missing = || {
            format!(
                "cannot find {} for -l {name}; name its folder with -L",
                names.join(" or ")
            )
        };
        self.search(&names).with_context(missing)
    }

    /// Adds an object, an archive or a shared library, or the files that a linker script names.
    fn add(&mut self, path: &Path, is_whole: bool, depth: usize) -> Result<()> {
        let file = InputFile::open(path)?;
        let (bytes, (offset, kind)) = (&*file, SHARED_TYPE);
        if bytes.starts_with(b"\x7fELF") && bytes.get(offset..offset + kind.len()) == Some(kind) {
            // The path is made absolute, because the dynamic loader would search its own folders
            // for a name without a slash.
            self.shared
                .push((std::path::absolute(path)?, self.inputs.len()));
        } else if let Some(names) = str::from_utf8(bytes).ok().and_then(script_inputs) {
            ensure!(
                depth < MAX_NESTING,
                "{} is nested more than {MAX_NESTING} scripts deep",
                path.display()
            );
            for name in names {
                let found = match name.strip_prefix("-l") {
                    Some(library) => self.library(library)?,
                    // A relative name is tried beside the script first, and then in the search
                    // folders. Joining a folder to an absolute path leaves that path unchanged.
                    None => match self
                        .search(&[std::path::absolute(path)?.with_file_name(name), name.into()])
                    {
                        Some(found) => found,
                        None => bail!("cannot find {name}, which {} names", path.display()),
                    },
                };
                self.add(&found, is_whole, depth + 1)?;
            }
        } else {
            self.inputs.push((file, is_whole));
        }
        Ok(())
    }
}

/// The files in the `INPUT` and `GROUP` commands of a linker script such as `libm.so`.
fn script_inputs(script: &str) -> Option<Vec<&str>> {
    let mut parts = script.split("/*");
    let code = parts
        .next()
        .into_iter()
        .chain(parts.filter_map(|part| Some(part.split_once("*/")?.1)));
    let words = code.flat_map(|part| {
        part.split(|letter: char| letter.is_whitespace() || "(),".contains(letter))
    });
    let is_command = |word: &&str| matches!(*word, "INPUT" | "GROUP");
    let mut words = words.skip_while(|word| !is_command(word));
    words.next().filter(|_| !script.starts_with("!<"))?;
    Some(
        words
            .filter(|word| !word.is_empty() && !is_command(word) && *word != "AS_NEEDED")
            .collect(),
    )
}

/// The folders in which Linux distributions keep libraries.
fn system_folders() -> [PathBuf; 6] {
    let multiarch = Arch::host().multiarch_name();
    [
        "/usr/local/lib".into(),
        Path::new("/usr/lib").join(multiarch),
        Path::new("/lib").join(multiarch),
        "/usr/lib64".into(),
        "/lib64".into(),
        "/usr/lib".into(),
    ]
}

/// The folder of the newest GCC for the host, which holds `libgcc.a` and often `libstdc++.so`.
fn newest_gcc() -> Option<PathBuf> {
    // Distributions agree only on the first word of a target's name, which is the CPU.
    let cpu = Arch::host().multiarch_name().split('-').next()?;
    let children = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let targets = children(GCC_FOLDER.as_ref()).filter(|target| {
        let name = target.file_name().to_string_lossy().into_owned();
        name.starts_with(cpu) && name.contains("linux")
    });
    let releases = targets
        .flat_map(|target| children(&target.path()))
        .filter_map(|release| {
            let major: u32 = release
                .file_name()
                .to_str()?
                .split('.')
                .next()?
                .parse()
                .ok()?;
            Some((major, release.path())).filter(|(_, path)| path.join("libgcc.a").exists())
        });
    releases.max().map(|(_, path)| path)
}
