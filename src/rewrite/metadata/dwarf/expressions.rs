//! Updates the pointers to functions that DWARF expressions hold.
//!
//! An expression holds the address of a function where the compiler knows that a variable points to
//! it. The debugger must show the value that the pointer has in the output. The expression keeps
//! its size, like the DIE that it may be part of.

use anyhow::Result;
use gimli::{Operation, Reader as _};

use super::address_tables::{AddressChange, AddressRole};
use super::bytes::{ADDRESS_SIZE, FieldSlot, reader};
use super::code_map::CodeMap;
use super::dies::AddressSum;
use super::old_lists::ListReader;

/// Updates the addresses that `expression` holds, in `copy`, which starts out with the same bytes.
///
/// Changes to existing entries of `.debug_addr` are pushed to `addresses`. Returns the addresses
/// that need new entries there, each with the field in `copy` for its index.
pub(super) fn update_pointers(
    expression: &[u8],
    copy: &mut [u8],
    old: &ListReader,
    code_map: &CodeMap,
    addresses: &mut Vec<AddressChange>,
) -> Result<Vec<(FieldSlot, u64)>> {
    let mut added = Vec::new();
    let opcodes = [
        gimli::DW_OP_addr,
        gimli::DW_OP_addrx,
        gimli::DW_OP_GNU_addr_index,
    ];
    // Most expressions have no byte that could be one of those operations, and need not be parsed.
    if !expression
        .iter()
        .any(|&it| opcodes.contains(&gimli::DwOp(it)))
    {
        return Ok(added);
    }
    let mut rest = reader(expression);
    loop {
        let start = expression.len() - rest.len();
        if let Some(sum) = AddressSum::take_from(&mut rest) {
            let base = old.indexed_address(sum.index)?;
            if code_map.is_code(base) {
                // `DW_OP_addrx` stays, and its index is padded to cover the two operations after
                // it.
                let slot = FieldSlot::new(start + 1, expression.len() - rest.len() - start - 1);
                added.push((slot, code_map.pointer(base + sum.addend)));
            }
            continue;
        }
        // This is the end, or a vendor's operation whose length is unknown, which no reader gets
        // past.
        let Ok(operation) = Operation::parse(&mut rest, old.encoding) else {
            return Ok(added);
        };
        match operation {
            Operation::Address { address } => {
                let slot =
                    FieldSlot::new(expression.len() - rest.len() - ADDRESS_SIZE, ADDRESS_SIZE);
                slot.set(copy, code_map.pointer(address))?;
            }
            Operation::AddressIndex { index } => {
                let address = old.indexed_address(index.0)?;
                let new = code_map.pointer(address);
                if new != address {
                    addresses.push(AddressChange {
                        role: AddressRole::Pointer,
                        entry: old.address_slot(index.0),
                        address: new,
                    });
                }
            }
            _ => {}
        }
    }
}
