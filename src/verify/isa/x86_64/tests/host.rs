//! Runs code on the real CPU, in a child process that is built from `host.c`.

use std::io::{ErrorKind, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use fastrand::Rng;

use super::STATUS_BITS;
use super::samples::{CODE, number};
use crate::verify::read::unsigned;

/// The address of the only page that the code can write to.
pub(super) const SCRATCH: u64 = 0x3000_0000;
const PAGE: usize = 4096;
/// The sizes of the parts of the structure in `host.c` that come before the page.
const WORDS_SIZE: usize = 21 * 8;
const CODE_SIZE: usize = 256;

#[derive(Clone, PartialEq)]
pub(super) struct HostState {
    pub(super) registers: [u64; 16],
    /// The status flags, at their places in RFLAGS.
    pub(super) flags: u64,
    pub(super) rip: u64,
    pub(super) memory: Vec<u8>,
}

impl HostState {
    pub(super) fn random(rng: &mut Rng) -> Self {
        static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut rng = Rng::with_seed(3);
            (0..4 * PAGE)
                .flat_map(|_| number(&mut rng).to_le_bytes())
                .collect()
        });
        Self {
            registers: std::array::from_fn(|_| number(rng)),
            flags: rng.u64(..) & STATUS_BITS,
            rip: CODE,
            memory: POOL[8 * rng.usize(..3 * PAGE)..][..PAGE].to_vec(),
        }
    }

    /// The bytes at `address`, if they lie in the scratch page.
    pub(super) fn bytes_at(&mut self, address: u64, size: usize) -> Option<&mut [u8]> {
        let offset = address.wrapping_sub(SCRATCH) as usize;
        self.memory.get_mut(offset..)?.get_mut(..size)
    }

    pub(super) fn store(&mut self, address: u64, value: u64, width: u8) -> Option<()> {
        let place = self.bytes_at(address, width.into())?;
        place.copy_from_slice(&value.to_le_bytes()[..width.into()]);
        Some(())
    }
}

pub(super) struct HostCpu {
    child: Child,
    _folder: tempfile::TempDir,
}

impl HostCpu {
    /// Returns `None`, after saying why, if this machine cannot run the tests. In CI that fails.
    pub(super) fn start() -> Option<Self> {
        let skip = |reason: &str| {
            assert!(std::env::var_os("CI").is_none(), "{reason}");
            // Unlike `eprintln!`, this is not hidden by the test harness.
            writeln!(std::io::stderr(), "skipping a test on the CPU: {reason}").unwrap();
            None
        };
        if !cfg!(all(target_arch = "x86_64", target_os = "linux")) {
            return skip("the host is not x86-64 Linux");
        }
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("host.c"), include_str!("host.c")).unwrap();
        // A position-independent program lies far from the small numbers that registers often hold.
        let arguments = ["-fPIE", "-pie", "-o", "host", "host.c"];
        match Command::new("cc")
            .args(arguments)
            .current_dir(&folder)
            .status()
        {
            Err(error) if error.kind() == ErrorKind::NotFound => return skip("`cc` is missing"),
            status => assert!(status.unwrap().success()),
        }
        let mut command = Command::new(folder.path().join("host"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Some(Self {
            child: command.spawn().unwrap(),
            _folder: folder,
        })
    }

    /// Runs `code` until it is left or has taken `steps` steps. Returns `None` if it faults.
    pub(super) fn run(&mut self, code: &[u8], steps: u64, state: &HostState) -> Option<HostState> {
        let mut message = Vec::with_capacity(2 * PAGE);
        let rest = [state.flags, state.rip, steps, code.len() as u64, 0];
        for word in state.registers.iter().chain(&rest) {
            message.extend_from_slice(&word.to_le_bytes());
        }
        message.extend_from_slice(code);
        message.extend_from_slice(&[0xcc; CODE_SIZE][code.len()..]);
        message.extend_from_slice(&state.memory);
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(&message)
            .unwrap();
        let answer = self.child.stdout.as_mut().unwrap().read_exact(&mut message);
        answer.unwrap_or_else(|_| panic!("the helper died of {code:02x?}"));
        let word = |index: usize| unsigned(&message[8 * index..][..8]);
        (word(20) == 0).then(|| HostState {
            registers: std::array::from_fn(word),
            flags: word(16) & STATUS_BITS,
            rip: word(17),
            memory: message[WORDS_SIZE + CODE_SIZE..].to_vec(),
        })
    }
}

impl Drop for HostCpu {
    fn drop(&mut self) {
        // Waiting closes the helper's input, which ends it.
        _ = self.child.wait();
    }
}
