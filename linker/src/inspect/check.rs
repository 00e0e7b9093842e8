//! Equations over addresses and linked bytes, for tests of a fixup.

use hashbrown::HashMap;

use super::View;
use crate::{LinkError, SectionId};

/// The parser recurses at each bracket, so this limit keeps a script from overflowing the stack.
const MAX_DEPTH: usize = 64;

type Operator = (&'static str, fn(i64, i64) -> i64);
type Comparison = (&'static str, fn(&i64, &i64) -> bool);

/// From the loosest binding to the tightest.
const OPERATORS: [&[Operator]; 5] = [
    &[("|", |a, b| a | b)],
    &[("&", |a, b| a & b)],
    &[
        ("<<", |a, b| {
            a.unbounded_shl(b.try_into().unwrap_or(u32::MAX))
        }),
        (">>", |a, b| {
            a.unbounded_shr(b.try_into().unwrap_or(u32::MAX))
        }),
    ],
    &[("+", i64::wrapping_add), ("-", i64::wrapping_sub)],
    &[("*", i64::wrapping_mul)],
];
const COMPARISONS: [Comparison; 7] = [
    ("==", i64::eq),
    ("=", i64::eq),
    ("!=", i64::ne),
    ("<=", i64::le),
    (">=", i64::ge),
    ("<", i64::lt),
    (">", i64::gt),
];

impl View<'_> {
    /// Checks an equation on each line of `script`, and returns how many there are. Addresses must
    /// be final. The error lists every line that is false or cannot be read.
    ///
    /// ```text
    /// # The call at the start of main goes to helper.
    /// i32(main + 1) = helper - (main + 5)
    /// u64(stderr@got) = stderr
    /// end(.text) - start(.text) < 0x1000
    /// ```
    pub fn check(&self, script: &str) -> Result<usize, LinkError> {
        let mut parser = EquationParser {
            view: *self,
            rest: "",
            depth: 0,
            sections: HashMap::new(),
        };
        let (mut count, mut failures) = (0, Vec::new());
        for (line, number) in script.lines().zip(1..) {
            parser.rest = line;
            if !parser.is_at_end() {
                count += 1;
                let failure = parser.equation().err();
                failures
                    .extend(failure.map(|why| format!("line {number}: {}: {why}", line.trim())));
            }
        }
        match count {
            0 => Err(LinkError::other("there is no equation to check")),
            _ if failures.is_empty() => Ok(count),
            _ => Err(LinkError::other(failures.join("\n"))),
        }
    }
}

/// A recursive-descent parser that evaluates as it reads.
struct EquationParser<'view, 'script> {
    view: View<'view>,
    /// The unread part of the current line.
    rest: &'script str,
    depth: usize,
    /// The bytes of the sections that were read so far.
    sections: HashMap<SectionId, Vec<u8>>,
}

impl<'script> EquationParser<'_, 'script> {
    fn is_at_end(&self) -> bool {
        matches!(self.rest.trim_start().chars().next(), None | Some('#'))
    }

    fn take(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start().strip_prefix(token);
        rest.inspect(|rest| self.rest = rest).is_some()
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} before `{rest}`"),
        }
    }

    fn equation(&mut self) -> Result<(), String> {
        self.depth = 0;
        let left = self.expression(0)?;
        let comparison = COMPARISONS.iter().find(|(token, _)| self.take(token));
        let (_, holds) = comparison.ok_or_else(|| self.expected("a comparison"))?;
        let right = self.expression(0)?;
        match () {
            () if !self.is_at_end() => Err(self.expected("the end of the line")),
            () if holds(&left, &right) => Ok(()),
            () => Err(format!(
                "the left side is {left:#x} and the right side is {right:#x}"
            )),
        }
    }

    /// Evaluates an expression whose operators bind at least as tightly as `OPERATORS[level]`.
    fn expression(&mut self, level: usize) -> Result<i64, String> {
        let Some(operators) = OPERATORS.get(level) else {
            let is_negated = self.take("-");
            return self.term().map(|value| {
                if is_negated {
                    value.wrapping_neg()
                } else {
                    value
                }
            });
        };
        let mut value = self.expression(level + 1)?;
        while let Some((_, apply)) = operators.iter().find(|(token, _)| self.take(token)) {
            value = apply(value, self.expression(level + 1)?);
        }
        Ok(value)
    }

    fn close(&mut self) -> Result<(), String> {
        self.take(")")
            .then_some(())
            .ok_or_else(|| self.expected("`)`"))
    }

    /// Evaluates the expression after an opening bracket, and takes the closing one.
    fn bracketed(&mut self) -> Result<i64, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("brackets are nested more than {MAX_DEPTH} deep"));
        }
        let value = self.expression(0)?;
        self.depth -= 1;
        self.close().map(|()| value)
    }

    fn word(&mut self) -> Result<&'script str, String> {
        let (word, rest) = if self.take("\"") {
            self.rest
                .split_once('"')
                .ok_or("a quotation does not end")?
        } else {
            let rest = self.rest.trim_start();
            let ends_word = |letter: char| !letter.is_alphanumeric() && !"_.$@".contains(letter);
            rest.split_at(rest.find(ends_word).unwrap_or(rest.len()))
        };
        if word.is_empty() {
            return Err(self.expected("a name or a number"));
        }
        self.rest = rest;
        Ok(word)
    }

    fn term(&mut self) -> Result<i64, String> {
        if self.take("(") {
            return self.bracketed();
        }
        let word = self.word()?;
        if self.take("(") {
            return self.call(word);
        }
        if word.starts_with(|letter: char| letter.is_ascii_digit()) {
            let (digits, radix) = word
                .strip_prefix("0x")
                .map_or((word, 10), |digits| (digits, 16));
            let number = u64::from_str_radix(digits, radix);
            return number
                .map(u64::cast_signed)
                .map_err(|_| format!("`{word}` is not a number"));
        }
        let (target, offset) = self
            .view
            .find(word)
            .ok_or_else(|| format!("there is no symbol `{word}`"))?;
        let address = self.view.graph.address_of(target);
        let address = address.ok_or_else(|| format!("`{word}` has no address; it may be dead"))?;
        let relaxed = match target {
            crate::Target::Block(block) => self.view.graph.relaxed_offset(block, offset),
            _ => offset,
        };
        Ok(address.wrapping_add(relaxed.into()).cast_signed())
    }

    fn call(&mut self, function: &str) -> Result<i64, String> {
        Ok(match function {
            "u8" => u8::from_le_bytes(self.load()?).into(),
            "i8" => i8::from_le_bytes(self.load()?).into(),
            "u16" => u16::from_le_bytes(self.load()?).into(),
            "i16" => i16::from_le_bytes(self.load()?).into(),
            "u32" => u32::from_le_bytes(self.load()?).into(),
            "i32" => i32::from_le_bytes(self.load()?).into(),
            "u64" | "i64" => i64::from_le_bytes(self.load()?),
            "start" | "end" => {
                let (name, graph) = (self.word()?, self.view.graph);
                self.close()?;
                let mut named = self
                    .view
                    .used_sections()
                    .filter(|&id| graph.section(id).name() == name);
                let range = named.find_map(|id| graph.section_range(id));
                let range = range.ok_or_else(|| format!("no section `{name}` has an address"))?;
                if function == "start" {
                    range.start
                } else {
                    range.end
                }
                .cast_signed()
            }
            _ => return Err(format!("there is no function `{function}`")),
        })
    }

    /// The linked bytes at the address in the brackets.
    fn load<const WIDTH: usize>(&mut self) -> Result<[u8; WIDTH], String> {
        let (address, graph) = (self.bracketed()?.cast_unsigned(), self.view.graph);
        let outside = || format!("the {WIDTH} bytes at {address:#x} lie in no section");
        let mut placed = graph
            .sections()
            .filter_map(|id| Some((id, graph.section_range(id)?)));
        let (id, range) = placed
            .find(|(_, range)| range.contains(&address))
            .ok_or_else(outside)?;
        if !self.sections.contains_key(&id) {
            let bytes = graph.read_section(id).map_err(|error| error.to_string())?;
            self.sections.insert(id, bytes);
        }
        let bytes = &self.sections[&id][(address - range.start) as usize..];
        bytes.first_chunk().copied().ok_or_else(outside)
    }
}
