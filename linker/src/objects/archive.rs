//! Static archives: which member defines what.

use object::read::archive::{ArchiveFile, ArchiveMember, ArchiveOffset};

use super::Input;
use super::file::text;
use super::interner::{Hasher, Name};
use crate::LinkError;

/// An object's name for messages, and its bytes.
pub(super) type Source<'data> = (String, &'data [u8]);

/// What an input adds to a link.
#[derive(Default)]
pub(super) struct Contents<'data> {
    /// Objects that are loaded in any case.
    pub(super) objects: Vec<Source<'data>>,
    /// Symbols on offer, each with the offset of its member.
    pub(super) offers: Vec<(Name<'data>, u64)>,
    archive: Option<ArchiveFile<'data>>,
}

impl<'data> Contents<'data> {
    pub(super) fn read(input: &Input<'data>, hasher: &Hasher) -> Result<Self, LinkError> {
        let mut contents = Self::default();
        if input.bytes.starts_with(&object::archive::THIN_MAGIC) {
            return Err(LinkError::input(
                &input.name,
                "it is a thin archive; name its members instead",
            ));
        }
        if !input.bytes.starts_with(&object::archive::MAGIC) {
            contents.objects.push((input.name.clone(), input.bytes));
            return Ok(contents);
        }
        let damaged = |error| damaged(input, error);
        let archive = ArchiveFile::parse(input.bytes).map_err(damaged)?;
        if input.is_whole {
            let members = archive.members().map(|member| source(input, &member?));
            contents.objects = members.collect::<Result<_, _>>().map_err(damaged)?;
        } else if let Some(symbols) = archive.symbols().map_err(damaged)? {
            let offers =
                symbols.map(|symbol| symbol.map(|it| (hasher.name(it.name()), it.offset().0)));
            contents.offers = offers.collect::<Result<_, _>>().map_err(damaged)?;
            contents.archive = Some(archive);
        } else if archive.members().next().is_some() {
            return Err(LinkError::input(
                &input.name,
                "the archive has no index; run ranlib on it",
            ));
        }
        Ok(contents)
    }

    /// The member that one of the offers names.
    pub(super) fn member(
        &self,
        input: &Input<'data>,
        offset: u64,
    ) -> Result<Source<'data>, LinkError> {
        let archive = self.archive.expect("only an archive makes offers");
        let member = archive.member(ArchiveOffset(offset));
        let source = member.and_then(|member| source(input, &member));
        source.map_err(|error| damaged(input, error))
    }
}

fn source<'data>(
    input: &Input<'data>,
    member: &ArchiveMember<'data>,
) -> object::Result<Source<'data>> {
    let name = format!("{}({})", input.name, text(member.name()));
    Ok((name, member.data(input.bytes)?))
}

fn damaged(input: &Input<'_>, error: object::Error) -> LinkError {
    LinkError::input(&input.name, format!("damaged archive: {error}"))
}
