//! Addresses and ancillary data, as the kernel lays them out.

use std::iter;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

/// A `sockaddr_in` or a `sockaddr_in6`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub(super) struct Name(pub(super) [u8; size_of::<libc::sockaddr_in6>()]);

impl Name {
    /// Returns its length too.
    #[inline]
    pub(super) fn of(address: SocketAddr) -> (Name, usize) {
        let mut bytes = Name::default().0;
        let (family, len) = match address {
            SocketAddr::V4(address) => {
                bytes[4..8].copy_from_slice(&address.ip().octets());
                (libc::AF_INET, size_of::<libc::sockaddr_in>())
            }
            SocketAddr::V6(address) => {
                bytes[4..8].copy_from_slice(&address.flowinfo().to_ne_bytes());
                bytes[8..24].copy_from_slice(&address.ip().octets());
                bytes[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
                (libc::AF_INET6, bytes.len())
            }
        };
        bytes[..2].copy_from_slice(&(family as libc::sa_family_t).to_ne_bytes());
        bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
        (Name(bytes), len)
    }

    #[inline]
    pub(super) fn address(&self) -> SocketAddr {
        let (bytes, port) = (&self.0, u16::from_be_bytes(field(&self.0, 2)));
        if i32::from(u16::from_ne_bytes(field(bytes, 0))) == libc::AF_INET {
            return (Ipv4Addr::from(field::<4>(bytes, 4)), port).into();
        }
        let [flow, scope] = [4, 24].map(|at| u32::from_ne_bytes(field(bytes, at)));
        SocketAddrV6::new(field::<16>(bytes, 8).into(), port, flow, scope).into()
    }
}

/// The `N` bytes at `offset`, or zeros if `bytes` ends first.
#[inline]
pub(super) fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

/// A level, and a type within that.
pub(super) type ControlKind = (libc::c_int, libc::c_int);

/// Room for control messages. Each is its length, its kind and its data, padded to eight bytes.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct Control<const N: usize>(pub(super) [u8; N]);

const HEADER: usize = size_of::<libc::cmsghdr>();

impl<const N: usize> Control<N> {
    /// Adds a message to the first `len` bytes.
    #[inline]
    pub(super) fn push(&mut self, len: &mut usize, (level, kind): ControlKind, data: &[u8]) {
        let message = &mut self.0[*len..][..HEADER + data.len()];
        message[..8].copy_from_slice(&(HEADER + data.len()).to_ne_bytes());
        message[8..12].copy_from_slice(&level.to_ne_bytes());
        message[12..HEADER].copy_from_slice(&kind.to_ne_bytes());
        message[HEADER..].copy_from_slice(data);
        *len += message.len().next_multiple_of(8);
    }

    /// The messages in the first `len` bytes.
    #[inline]
    pub(super) fn messages(&self, len: usize) -> impl Iterator<Item = (ControlKind, &[u8])> {
        let mut rest = &self.0[..len.min(N)];
        iter::from_fn(move || {
            let len = usize::from_ne_bytes(field(rest, 0));
            let kind = (i32::from_ne_bytes(field(rest, 8)), i32::from_ne_bytes(field(rest, 12)));
            let data = rest.get(HEADER..len)?;
            rest = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
            Some((kind, data))
        })
    }
}

/// The header of one message in a batch. It is valid while what it is given is.
#[inline]
pub(super) fn header(
    (name, name_len): (*mut Name, usize),
    (vectors, vector_count): (*mut libc::iovec, usize),
    (control, control_len): (*mut u8, usize),
) -> libc::mmsghdr {
    // SAFETY: it is integers and raw pointers, for which all zeros is a valid value.
    let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
    let it = &mut header.msg_hdr;
    (it.msg_name, it.msg_namelen) = (name.cast(), name_len as _);
    (it.msg_iov, it.msg_iovlen) = (vectors, vector_count as _);
    (it.msg_control, it.msg_controllen) = (control.cast(), control_len as _);
    header
}
