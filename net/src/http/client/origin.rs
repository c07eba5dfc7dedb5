//! Where a request goes.

use super::error::ClientError;
use hyper::Uri;
use hyper::http::uri::{Authority, Scheme};
use std::net::IpAddr;

/// The scheme, host and port of a URL that the client can use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    pub(super) is_secure: bool,
    /// As it was written, but for an empty port.
    pub(super) authority: Authority,
}

impl Origin {
    pub(super) fn of(uri: &Uri) -> Result<Origin, ClientError> {
        let Some((scheme, authority)) = uri.scheme().zip(uri.authority()) else {
            return Err(ClientError::Invalid(NOT_ABSOLUTE));
        };
        let is_secure = *scheme == Scheme::HTTPS;
        if !is_secure && *scheme != Scheme::HTTP {
            let why = "the URL's scheme is not supported: use `http` or `https`";
            return Err(ClientError::Invalid(why));
        }
        if is_secure && !cfg!(feature = "tls") {
            let why = "an `https` URL needs the `tls` feature of `ringfence-net`";
            return Err(ClientError::Invalid(why));
        }
        Ok(Origin { is_secure, authority: host_and_port(authority).map_err(ClientError::Invalid)? })
    }

    /// Without the brackets of an IPv6 address.
    pub(super) fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub(super) fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.is_secure { 443 } else { 80 })
    }

    /// Whether the two differ only in spelling.
    pub(super) fn is_same(&self, other: &Origin) -> bool {
        (self.is_secure, self.port()) == (other.is_secure, other.port())
            && self.host().eq_ignore_ascii_case(other.host())
    }
}

const NOT_ABSOLUTE: &str = "the URL is not absolute: write it like `http://host:port/path`";

/// Checks that `authority` is a host with or without a port. An empty port is none (RFC 3986, 3.2.3).
pub(super) fn host_and_port(authority: &Authority) -> Result<Authority, &'static str> {
    let (whole, host) = (authority.as_str(), authority.host());
    match whole.strip_prefix(host) {
        _ if whole.contains('@') => {
            Err("the URL holds credentials: put them in an `Authorization` header")
        }
        _ if host.is_empty() => Err(NOT_ABSOLUTE),
        Some(":") => host.parse().map_err(|_| NOT_ABSOLUTE),
        Some(port) if port.is_empty() || authority.port_u16().is_some() => Ok(authority.clone()),
        _ => Err("the URL's port is not valid: give a number up to 65535"),
    }
}

/// Whether `ip` is on this machine or in a range that is set aside for private networks.
pub(super) fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        // Clusters and VPNs use the range of RFC 6598, 100.64.0.0/10, as a private one.
        IpAddr::V4(ip) => {
            ip.is_loopback() || ip.is_private() || matches!(ip.octets(), [100, 64..128, ..])
        }
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unique_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_the_private_ranges_are_private() {
        let private = "127.9.9.9 10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.0 \
                       100.127.255.255 ::1 fc00:: fdff::1 ::ffff:10.0.0.1";
        let others = "203.0.113.1 172.15.255.255 172.32.0.0 100.63.255.255 100.128.0.0 169.254.0.1 \
                      2001:db8::1 fbff::1 fe00:: fe80::1 ::ffff:203.0.113.1 64:ff9b::a00:1";
        for (list, expected) in [(private, true), (others, false)] {
            for ip in list.split_whitespace() {
                assert_eq!(is_private(ip.parse().unwrap()), expected, "{ip}");
            }
        }
    }

    #[test]
    fn an_empty_port_is_the_default_one() {
        let origin = |url: &str| Origin::of(&url.parse().unwrap()).unwrap();
        assert_eq!(origin("http://localhost:/"), origin("http://localhost/"));
        assert_eq!((origin("http://[::1]:/").host(), origin("http://[::1]:/").port()), ("::1", 80));
        assert!(origin("http://LOCALHOST:80/a").is_same(&origin("http://localhost")));
        assert!(!origin("http://localhost:81").is_same(&origin("http://localhost")));
    }
}
