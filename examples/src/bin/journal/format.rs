//! The bytes of the file `records`. Numbers are little-endian, and checksums are CRC-32.
//!
//! ```text
//! header   "ringfence-journal\n", version: u32, and two marks
//! mark     synced length: u64, checksum: u32
//! record   length: u32, checksum: u32, and that many bytes
//! ```
//!
//! A mark says how much of the file had been synced. A bad record before that is damage, and one after
//! it is a write that a crash has torn. The marks are written in turn, so one is always whole.
//!
//! A record's checksum continues that of the one before, so the last stands for the whole log.

use bytes::Buf;
use std::fmt;

const MAGIC: &[u8] = b"ringfence-journal\n";
const VERSION: u32 = 1;

const MARK_LEN: usize = 12;
const FIRST_MARK: usize = MAGIC.len() + 4;
pub(crate) const HEADER_LEN: usize = FIRST_MARK + 2 * MARK_LEN;

/// What a record takes on top of its bytes.
pub(crate) const OVERHEAD: usize = 8;
pub(crate) const MAX_RECORD: usize = 1 << 20;

/// The most that is read, written or sent at a time. Any record fits.
pub(crate) const MAX_BATCH: usize = 4 << 20;

/// The end of a record, in any copy of the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Position {
    /// Of that record, from 1.
    pub(crate) number: usize,
    pub(crate) offset: u64,
    checksum: u32,
}

impl Position {
    /// The checksum is not 0, or zeros could pass for a record.
    pub(crate) const START: Position =
        Position { number: 0, offset: HEADER_LEN as u64, checksum: 1 };

    fn after(self, record: &[u8]) -> Position {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(&(record.len() as u32).to_le_bytes());
        hasher.update(record);
        let offset = self.offset + (OVERHEAD + record.len()) as u64;
        Position { number: self.number + 1, offset, checksum: hasher.finalize() }
    }

    /// Adds the next record to `bytes`, and returns its end.
    pub(crate) fn encode(self, record: &[u8], bytes: &mut Vec<u8>) -> Position {
        let end = self.after(record);
        bytes.extend((record.len() as u32).to_le_bytes());
        bytes.extend(end.checksum.to_le_bytes());
        bytes.extend(record);
        end
    }

    /// The ends of the records in `bytes`, as far as those are whole and follow from here.
    pub(crate) fn decode(mut self, mut bytes: &[u8]) -> Vec<Position> {
        let next = || {
            let (len, checksum) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
            self = self.after(bytes.split_off(..len as usize)?);
            (self.checksum == checksum).then_some(self)
        };
        std::iter::from_fn(next).collect()
    }

    /// Reads what `Display` writes.
    pub(crate) fn parse(text: &str) -> Option<Position> {
        let mut parts = text.splitn(3, '-');
        let (number, offset) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(Position { number, offset, checksum: parts.next()?.parse().ok()? })
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.number, self.offset, self.checksum)
    }
}

pub(crate) fn new_header() -> Vec<u8> {
    let mark = mark(HEADER_LEN as u64);
    [MAGIC, &VERSION.to_le_bytes(), &mark, &mark].concat()
}

pub(crate) fn mark(synced: u64) -> Vec<u8> {
    let synced = synced.to_le_bytes();
    [&synced[..], &crc32fast::hash(&synced).to_le_bytes()].concat()
}

/// Where mark 0 or 1 lies.
pub(crate) fn mark_offset(index: usize) -> u64 {
    (FIRST_MARK + index * MARK_LEN) as u64
}

/// The synced length, and the index of the mark that gives it.
pub(crate) fn read_header(header: &[u8]) -> Result<(u64, usize), String> {
    let mut rest = header.strip_prefix(MAGIC).ok_or("it does not begin as a journal does")?;
    let version = rest.try_get_u32_le().map_err(|_| "its header is cut short")?;
    if version != VERSION {
        return Err(format!("it has format version {version}, and this program reads {VERSION}"));
    }
    let valid = |bytes: &[u8]| { bytes }.try_get_u64_le().ok().filter(|&it| mark(it) == bytes);
    let marks = rest.chunks(MARK_LEN).zip(0..).filter_map(|(it, index)| Some((valid(it)?, index)));
    Ok(marks.max().ok_or("its header is damaged")?)
}
