//! TLS through rustls. Run [`tokio_rustls`]'s acceptor or connector over an
//! [`Adapter`](crate::Adapter), with settings from here or of your own.
//!
//! The settings from here use *ring*, which has no post-quantum key exchange.
//!
//! # PEM files
//! They may be UTF-8 or, after a byte-order mark, UTF-16. Line endings, indents, text between the
//! blocks and files that were joined without a newline make no difference. No certificate is left
//! out in silence. A damaged block, an encrypted key, a `TRUSTED CERTIFICATE`, PKCS #7 or DER is an
//! error that names the file, the cause and the remedy.

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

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
    let secret = private_key(key)?;
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, secret))
        .map_err(|error| unusable(format_args!("the private key of {chain:?}"), key, error))
}

/// A client's settings, which trust the certificates in a PEM file and no others.
///
/// It reads the file with blocking calls, so call it before serving.
///
/// # Errors
/// `InvalidInput`, naming the file, if it cannot be read, holds no certificate, or holds one that
/// cannot be used.
pub fn client_config(roots: impl AsRef<Path>) -> io::Result<ClientConfig> {
    let (path, mut roots) = (roots.as_ref(), RootCertStore::empty());
    for (certificate, number) in certificates(path)?.into_iter().zip(1..) {
        let invalid = |error| format!("certificate {number} is not valid: {error}");
        roots.add(certificate).map_err(|error| unusable(CERTIFICATES, path, invalid(error)))?;
    }
    trusting(roots)
}

/// A client's settings, which trust the system's root certificates. If `SSL_CERT_FILE` or
/// `SSL_CERT_DIR` is set, they trust what that names instead. Roots that cannot be used are logged.
///
/// It reads files with blocking calls, so call it before serving.
///
/// # Errors
/// `NotFound` if there is no usable root.
pub fn system_client_config() -> io::Result<ClientConfig> {
    let (found, mut roots) = (rustls_native_certs::load_native_certs(), RootCertStore::empty());
    let mut problems: Vec<_> = found.errors.iter().map(ToString::to_string).collect();
    if let (_, invalid @ 1..) = roots.add_parsable_certificates(found.certs) {
        problems.push(format!("{invalid} certificates are not valid"));
    }
    if roots.is_empty() {
        problems.push("install `ca-certificates`, or name a PEM file in `SSL_CERT_FILE`".into());
        let message = format!("the system has no root certificates: {}", problems.join("; "));
        return Err(io::Error::new(io::ErrorKind::NotFound, message));
    }
    for problem in problems {
        log::warn!(target: "ringfence", "some of the system's roots are left out: {problem:?}");
    }
    trusting(roots)
}

fn trusting(roots: RootCertStore) -> io::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

const CERTIFICATES: &str = "certificates";

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let refuse = |why: &str| unusable(CERTIFICATES, path, why);
    let text = pem_text(path).map_err(|error| refuse(&error.to_string()))?;
    let found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let found = found.map_err(|error| refuse(describe(&error)))?;
    // The decoder passes over what it does not know, so count the boundaries that it should have used.
    let is_boundary = |line: &&str| {
        (line.contains("BEGIN ") || line.contains("END "))
            && (line.contains("CERTIFICATE") || line.contains("PKCS7"))
            && !line.contains("REQUEST")
    };
    match text.lines().filter(is_boundary).count() {
        0 => Err(refuse("it holds none; convert DER with `openssl x509 -inform der`")),
        boundaries if boundaries == 2 * found.len() => Ok(found),
        _ if text.contains("TRUSTED CERTIFICATE") => Err(refuse(
            "a TRUSTED CERTIFICATE has trust rules that rustls cannot keep; `openssl x509` removes them",
        )),
        _ if text.contains("PKCS7") => {
            Err(refuse("it holds PKCS7; convert that with `openssl pkcs7 -print_certs`"))
        }
        _ => Err(refuse(DAMAGED_BOUNDARY)),
    }
}

fn private_key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    let refuse = |why: &str| unusable("a private key", path, why);
    let text = pem_text(path).map_err(|error| refuse(&error.to_string()))?;
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| {
        let encrypted = "the key is encrypted; decrypt it with `openssl pkey`";
        refuse(if text.contains("ENCRYPTED") { encrypted } else { describe(&error) })
    })
}

/// The file without its `#` comments, and with each boundary at the start of a line. A byte-order
/// mark, an indent or the end of another file may have stood before it.
fn pem_text(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let lines: Vec<_> = text.split(['\r', '\n']).filter(|line| !line.starts_with('#')).collect();
    Ok(lines.join("\n").replace("-----BEGIN ", "\n-----BEGIN ").replace("-----END ", "\n-----END "))
}

const DAMAGED_BOUNDARY: &str = "a BEGIN or END line is missing or damaged";

/// The decoder's own messages quote the file, which may be a secret, as lists of numbers.
fn describe(error: &pem::Error) -> &'static str {
    match error {
        pem::Error::NoItemsFound => "it holds none",
        pem::Error::MissingSectionEnd { .. } | pem::Error::IllegalSectionStart { .. } => {
            DAMAGED_BOUNDARY
        }
        _ => "the text between a BEGIN line and its END line is damaged",
    }
}

fn unusable(what: impl Display, path: &Path, why: impl Display) -> io::Error {
    let message = format!("cannot use {path:?} ({why}): give a readable PEM file with {what}");
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
