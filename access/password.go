package access

import (
	"crypto/md5" //nolint:gosec // RabbitMQ before 3.6 stored MD5 hashes
	"crypto/rand"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/subtle"
	"encoding/base64"
	"fmt"
	"hash"
)

// Algorithm names a password hash function, as RabbitMQ's definitions files do.
type Algorithm string

// The algorithms that RabbitMQ offers.
const (
	SHA256 Algorithm = "rabbit_password_hashing_sha256"
	SHA512 Algorithm = "rabbit_password_hashing_sha512"
	MD5    Algorithm = "rabbit_password_hashing_md5"
)

const saltSize = 4

func (a Algorithm) hash() hash.Hash {
	switch a {
	case SHA256:
		return sha256.New()
	case SHA512:
		return sha512.New()
	case MD5:
		return md5.New() //nolint:gosec // see the import
	}
	return nil
}

// Password is a salted password hash in RabbitMQ's form. The zero value matches no password.
// Passwords can be compared with ==.
type Password struct {
	algorithm Algorithm
	salted    string // the salt, then the digest of salt and password
}

// HashPassword hashes a password with SHA-256 and a new salt.
func HashPassword(plain string) Password {
	var salt [saltSize]byte
	_, _ = rand.Read(salt[:]) // never fails
	return Password{SHA256, string(salted(SHA256, salt[:], plain))}
}

// ParsePassword reads the base64 password_hash of a RabbitMQ user. An empty hash gives the zero Password.
func ParsePassword(algorithm Algorithm, encoded string) (Password, error) {
	h := algorithm.hash()
	if h == nil {
		return Password{}, fmt.Errorf("unknown password hashing algorithm %q", algorithm)
	}
	if encoded == "" {
		return Password{}, nil
	}
	raw, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return Password{}, fmt.Errorf("password hash is not base64: %w", err)
	}
	if want := saltSize + h.Size(); len(raw) != want {
		return Password{}, fmt.Errorf("password hash has %d bytes, but %s gives %d", len(raw), algorithm, want)
	}
	return Password{algorithm, string(raw)}, nil
}

// Encode is the inverse of [ParsePassword].
func (p Password) Encode() (algorithm Algorithm, encoded string) {
	if p.salted == "" {
		return SHA256, ""
	}
	return p.algorithm, base64.StdEncoding.EncodeToString([]byte(p.salted))
}

// Matches reports, in constant time, whether plain is the password. As in RabbitMQ, the empty
// password never matches.
func (p Password) Matches(plain string) bool {
	usable := p.salted != "" && plain != ""
	if p.salted == "" {
		// Take as long as for a real hash, so that timing does not tell which users exist.
		p = Password{SHA256, string(make([]byte, saltSize+sha256.Size))}
	}
	got := salted(p.algorithm, []byte(p.salted[:saltSize]), plain)
	return subtle.ConstantTimeCompare(got, []byte(p.salted)) == 1 && usable
}

func salted(a Algorithm, salt []byte, plain string) []byte {
	h := a.hash()
	h.Write(salt)
	h.Write([]byte(plain))
	return h.Sum(salt)
}
