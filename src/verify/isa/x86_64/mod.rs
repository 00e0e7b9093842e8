//! TODO

pub(crate) mod audit;
pub(crate) mod likeness;

fn decoder(bytes: &[u8], address: u64) -> iced_x86::Decoder<'_> {
    iced_x86::Decoder::with_ip(64, bytes, address, iced_x86::DecoderOptions::NONE)
}
