//! TLS through rustls. Run [`tokio_rustls`]'s acceptor or connector over an
//! [`Adapter`](crate::Adapter), with settings from here or of your own.
//!
//! The settings from here use *ring*, which has no post-quantum key exchange.

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

pub use {rustls, tokio_rustls};

/// A server's settings, from PEM files of its certificate chain and its private key.
///
/// It reads the files with blocking calls, so call it before serving.
///
/// # Errors
/// `InvalidInput`, naming the file, if one cannot be read or used, or the two do not match.
pub fn server_config(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> io::Result<ServerConfig> {
    let (chain, key) = (chain.as_ref(), key.as_ref());
    let certificates = certificates(chain)?;
    let secret =
        PrivateKeyDer::from_pem_file(key).map_err(|error| unusable("a private key", key, error))?;
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, secret))
        .map_err(|error| unusable(format_args!("the private key of {chain:?}"), key, error))
}

/// A client's settings, which trust the certificates in a PEM file, such as
/// `/etc/ssl/certs/ca-certificates.crt`.
///
/// It reads the file with blocking calls, so call it before serving.
///
/// # Errors
/// `InvalidInput`, naming the file, if it cannot be read or holds no valid certificate.
pub fn client_config(roots: impl AsRef<Path>) -> io::Result<ClientConfig> {
    let (path, mut roots) = (roots.as_ref(), RootCertStore::empty());
    if let (0, _) = roots.add_parsable_certificates(certificates(path)?) {
        return Err(unusable("certificates", path, "none is valid"));
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unusable("certificates", path, "it holds none")),
        read => read.map_err(|error| unusable("certificates", path, error)),
    }
}

fn unusable(what: impl Display, path: &Path, why: impl Display) -> io::Error {
    let message = format!("cannot use {path:?} ({why}): give a readable PEM file with {what}");
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
