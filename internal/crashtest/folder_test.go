package crashtest

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/storage"
)

func TestAnotherProcessHasTheFolder(t *testing.T) {
	t.Parallel()
	dir, waiting := t.TempDir(), warren.Config{Storage: storage.Config{Wait: true}}
	var child *os.Process
	opened := make(chan error, 1)
	tryToOpen := sync.OnceFunc(func() {
		_, err := warren.Open(t.Context(), dir, warren.Config{})
		assert.ErrorIs(t, err, storage.ErrLocked)
		assert.ErrorContains(t, err, dir)

		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, err = warren.Open(ctx, dir, waiting)
		assert.ErrorIs(t, err, storage.ErrLocked)
		assert.ErrorIs(t, err, context.DeadlineExceeded)

		time.AfterFunc(20*time.Millisecond, func() { _ = child.Kill() })
		b, err := warren.Open(t.Context(), dir, waiting)
		if err == nil {
			err = b.Close()
		}
		opened <- err
	})
	var events []event
	runChild(t, "load", dir, 0, func(p *os.Process) { child = p }, func(e event) {
		events = append(events, e)
		tryToOpen()
	})
	require.NoError(t, <-opened)
	audit(t, dir, events, events)
}

func TestStrayFilesAreLeftAlone(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	var strays []string
	litter := func(sub string) {
		require.NoError(t, os.Mkdir(filepath.Join(dir, sub, "lost+found"), 0o700))
		for _, name := range []string{".DS_Store", "Thumbs.db", "._00000000000000000001", "00000000000000000001.seg.bak", "checkpoint~"} {
			strays = append(strays, filepath.Join(dir, sub, name))
			require.NoError(t, os.WriteFile(filepath.Join(dir, sub, name), []byte("stray"), 0o600))
		}
	}
	litter(".")
	b := open(t, dir, warren.Config{MemoryLimit: mib})
	litter("journal")
	litter("segments")
	publish(t, declare(t, b, "q", warren.QueueConfig{}), 0, 300, 10_000)
	require.NoError(t, b.Close())

	b = open(t, dir, warren.Config{})
	assert.Equal(t, span(0, 300), ids(drain(t, queue(t, b, "q"))))
	require.NoError(t, b.Close())
	for _, path := range strays {
		assert.FileExists(t, path)
	}
}

func TestFilesArePrivate(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("files inherit their access there")
	}
	parent := t.TempDir()
	dir := filepath.Join(parent, "a", "b")
	b := open(t, dir, warren.Config{MemoryLimit: mib})
	publish(t, declare(t, b, "q", warren.QueueConfig{}), 0, 300, 10_000)
	require.NoError(t, b.Backup(t.Context(), filepath.Join(parent, "a", "backup")))
	require.NoError(t, b.Close())
	require.NoError(t, filepath.Walk(filepath.Dir(dir), func(path string, info fs.FileInfo, err error) error {
		require.NoError(t, err)
		assert.Zero(t, info.Mode().Perm()&0o077, path)
		return nil
	}))
}
