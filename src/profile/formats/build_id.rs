//! Finds the build id that a profile states, without parsing its counts.

use super::{counters, text, yaml};
use crate::formats::counter_file::{DescriptionChunk, chunk, header};
use crate::support::encoding::Cursor;

/// Only this many bytes of a YAML profile are searched for the build id.
const HEADER_LIMIT: usize = 16 << 10;

/// Returns `None` if the file is damaged or states no build id. Only counter files and YAML are
/// examined.
pub(crate) fn stated_build_id(bytes: &[u8]) -> Option<Vec<u8>> {
    let id = if counters::is_counter_file(bytes) {
        let first =
            DescriptionChunk::decode(&mut Cursor::new(bytes.get(header::SIZE as usize..)?, 0));
        let first = first.ok().filter(|it| it.kind == chunk::BINARY)?;
        first.payload().ok()?.to_vec()
    } else {
        let start = text::content(&bytes[..bytes.len().min(HEADER_LIMIT)]);
        let mut lines = (yaml::is_yaml(start).then_some(start)?).split(|&byte| byte == b'\n');
        let value = lines.find_map(|it| it.trim_ascii().strip_prefix(b"binary-build-id:"))?;
        let mut words = value.split(|byte| b" \t'\"".contains(byte));
        hex::decode(words.find(|word| !word.is_empty())?).ok()?
    };
    Some(id).filter(|id| !id.is_empty())
}
