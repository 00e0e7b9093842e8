//! The standard streams of a command that runs more than once.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::process::{ChildStdin, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::Errno;
use xxhash_rust::xxh3::Xxh3;

use super::scratch::Scratch;
use super::system::{Direction, is_ready};

pub(super) const POLL: Duration = Duration::from_millis(10);
const CHUNK_SIZE: usize = 1 << 16;
/// The most that a pipe holds under Linux's default limit.
const PIPE_CAPACITY: usize = 1 << 20;
/// So much of a stream is compared line by line. The rest counts as one line.
const KEPT_BYTES: usize = 8 << 20;

/// Our own standard input, as each run gets it.
pub(super) enum StandardInput {
    /// There is one run, or it is a device such as `/dev/null`.
    Inherited,
    /// The first run has it to itself. Nobody would type the same again, so the others get nothing.
    Terminal,
    /// Each run reads on from this offset.
    File(File, u64),
    /// A pipe or a socket. What the first run is given is saved in this file, for the others.
    Recorded(File),
}

impl StandardInput {
    pub(super) fn repeatable(scratch: &Scratch) -> io::Result<Self> {
        let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let kind = file.metadata()?.file_type();
        Ok(if file.is_terminal() {
            Self::Terminal
        } else if kind.is_fifo() || kind.is_socket() {
            Self::Recorded(File::create_new(scratch.private("input"))?)
        } else if kind.is_file() || kind.is_block_device() {
            let start = file.stream_position()?;
            Self::File(file, start)
        } else {
            Self::Inherited
        })
    }

    /// If this gives a pipe, [`Self::feed`] has to fill it.
    pub(super) fn open(&self, is_first: bool) -> io::Result<Stdio> {
        Ok(match self {
            Self::Terminal if !is_first => Stdio::null(),
            Self::Inherited | Self::Terminal => Stdio::inherit(),
            Self::File(file, start) => {
                (&*file).seek(SeekFrom::Start(*start))?;
                Stdio::inherit()
            }
            Self::Recorded(_) => Stdio::piped(),
        })
    }

    /// Returns when the input ends, the command closes it, or `has_ended` is set. So an input that
    /// never ends, or never comes, holds nothing up.
    pub(super) fn feed(
        &self,
        pipe: ChildStdin,
        is_first: bool,
        has_ended: &AtomicBool,
    ) -> io::Result<()> {
        let Self::Recorded(record) = self else {
            return Ok(());
        };
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let (source, mut chunk, mut offset) = (io::stdin(), vec![0; CHUNK_SIZE], 0);
        while !has_ended.load(Ordering::Acquire) {
            let size = match is_first {
                true => match read_soon(source.as_fd(), &mut chunk)? {
                    Some(size) => record.write_all_at(&chunk[..size], offset).map(|()| size)?,
                    None => continue,
                },
                false => record.read_at(&mut chunk, offset)?,
            };
            if size == 0 || !send(&pipe, &chunk[..size], has_ended) {
                break;
            }
            offset += size as u64;
        }
        Ok(())
    }
}

/// `None` if nothing came within [`POLL`].
fn read_soon(source: BorrowedFd, chunk: &mut [u8]) -> io::Result<Option<usize>> {
    if !is_ready(source, Direction::Read, POLL) {
        return Ok(None);
    }
    match rustix::io::read(source, chunk) {
        Err(Errno::INTR | Errno::AGAIN) => Ok(None),
        size => Ok(Some(size?)),
    }
}

/// Whether the command took all the bytes.
fn send(mut pipe: &ChildStdin, mut bytes: &[u8], has_ended: &AtomicBool) -> bool {
    while !bytes.is_empty() && !has_ended.load(Ordering::Acquire) {
        if is_ready(pipe.as_fd(), Direction::Write, POLL) {
            match pipe.write(bytes) {
                Ok(size) => bytes = &bytes[size..],
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return false,
                Err(_) => {}
            }
        }
    }
    bytes.is_empty()
}

/// What the command writes to `pipe`, with a last line that stands for all past [`KEPT_BYTES`].
/// A daemon that it leaves behind may hold the pipe open, so this ends when the command has.
pub(super) fn capture(pipe: impl AsFd, has_ended: &AtomicBool) -> io::Result<Vec<u8>> {
    let (mut kept, mut rest) = (Vec::new(), None::<Xxh3>);
    let (mut chunk, mut since_end) = (vec![0; CHUNK_SIZE], 0);
    while since_end <= PIPE_CAPACITY {
        let had_ended = has_ended.load(Ordering::Acquire);
        let size = match read_soon(pipe.as_fd(), &mut chunk)? {
            None if !had_ended => continue,
            None | Some(0) => break,
            Some(size) => size,
        };
        since_end += if had_ended { size } else { 0 };
        if let Some(rest) = &mut rest {
            rest.update(&chunk[..size]);
            continue;
        }
        kept.extend(&chunk[..size]);
        if kept.len() > KEPT_BYTES {
            // A cut after so many lines, and not bytes, stays put when a number gains a digit.
            let ends = Vec::from_iter(memchr::memchr_iter(b'\n', &kept[..KEPT_BYTES]));
            let cut = (ends.len().checked_ilog2()).map_or(KEPT_BYTES, |it| ends[(1 << it) - 1] + 1);
            rest.insert(Xxh3::new()).update(&kept.split_off(cut));
        }
    }
    if let Some(rest) = rest {
        write!(
            kept,
            "\n(more output, with the hash {:x})",
            rest.digest128()
        )?;
    }
    Ok(kept)
}
